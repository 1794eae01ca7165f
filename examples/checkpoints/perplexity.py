"""A language model's perplexity on a paragraph, as it is and after `prims convert --quantize`.

    python examples/checkpoints/perplexity.py int8 "int4 --group 32"

transformers runs the model in f32, with the weights that `prims.Checkpoint` decodes. So the format alone is measured,
and no kernel's rounding.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
import transformers

import prims

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES = ("int8", "int8 --group all", "fp8", "mxfp8", "int4", "int4 --group 32", "nvfp4", "mxfp4")
PARAGRAPH = (
    "A river begins as rain or melting snow on high ground. The water gathers in small streams, which join one "
    "another as they run downhill, and the growing current picks up sand and stones along the way. In the mountains "
    "the river is fast and narrow, and over thousands of years it cuts a deep valley into the rock. When it reaches "
    "the plains it slows down, drops much of what it has carried, and winds from side to side in wide bends. People "
    "have always settled on these plains, because the soil is rich and boats can carry their goods to market. But "
    "living beside a river has its price. After a week of heavy rain the water may rise over the banks and flood the "
    "fields and towns, so engineers build walls and dams to hold it back. At last the river meets the sea, where "
    "fresh water mixes with salt water and the remaining mud settles to form a delta. The sun warms the ocean, the "
    "vapor rises and turns into clouds, and the wind carries them back toward the hills, where the whole journey "
    "begins again."
)


class Quantized(NamedTuple):
    perplexity: float
    mean_error: float
    nbytes: int
    seconds: float


class Evaluator:
    def __init__(self, model: str = MODEL) -> None:
        files = ["*.json", "*.safetensors", "*.txt"]
        self.folder = model if Path(model).is_dir() else huggingface_hub.snapshot_download(model, allow_patterns=files)
        self.tokens = transformers.AutoTokenizer.from_pretrained(self.folder)(PARAGRAPH, return_tensors="pt").input_ids
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)

    @torch.no_grad()
    def perplexity(self, path: str | Path) -> float:
        for name, tensor in prims.Checkpoint(path).items():
            values = torch.from_numpy(tensor.dequantize()).mT if isinstance(tensor, prims.QuantizedWeights) else tensor
            self._model.get_parameter(name).copy_(values)
        return math.exp(self._model(self.tokens, labels=self.tokens).loss)

    def quantized(self, scheme: str) -> Quantized:
        with tempfile.TemporaryDirectory() as scratch:
            out, start = Path(scratch, "out"), time.perf_counter()
            command = ["convert", self.folder, str(out), "--quantize", *scheme.split(), "--json"]
            report = json.loads(subprocess.check_output([sys.executable, "-m", "prims", *command]))
            seconds = time.perf_counter() - start
            errors = [each["error"] for each in report["tensors"] if each["error"] is not None]
            nbytes = sum(path.stat().st_size for path in out.glob("*.safetensors"))
            return Quantized(self.perplexity(out), sum(errors) / len(errors), nbytes, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("schemes", nargs="*", default=SCHEMES)
    parser.add_argument("--model", default=MODEL, help="a folder, or a repository on Hugging Face (%(default)s)")
    arguments = parser.parse_args()
    evaluator = Evaluator(arguments.model)
    before = evaluator.perplexity(evaluator.folder)
    print(f"as it is: {before:.2f}, on {evaluator.tokens.numel()} tokens", flush=True)
    for scheme in arguments.schemes:
        after = evaluator.quantized(scheme)
        print(
            f"{scheme}: {after.perplexity:.2f} ({after.perplexity / before - 1:+.1%}),",
            f"mean relative error {after.mean_error:.4f}, {after.nbytes / 1e6:.0f} MB, {after.seconds:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
