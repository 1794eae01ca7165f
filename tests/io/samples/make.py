"""Writes layers.safetensors and settings.json: seeded layers that each library packed, and what it decodes them to.

Those libraries do not install beside the test tools. Unpack auto-gptq 0.7.1, autoawq 0.2.7, compressed-tensors 0.21
and loguru into a folder with `pip install --no-deps --target`, and run this with that folder on PYTHONPATH.
"""

import importlib.util
import json
import runpy
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

K, N = 96, 32


def module(package, path):
    """Without the package's __init__, which needs an older transformers."""
    return runpy.run_path(str(Path(importlib.util.find_spec(package).origin).parent / path))


def weights():
    return torch.randn(N, K) * torch.logspace(-2, 0, K)[torch.randperm(K)] * torch.rand(N, 1)


def gptq(bits, group, desc_act=False, sym=False):
    layer = module("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"](bits, group, K, N, False)
    count, top = layer.scales.shape[0], 2**bits
    index = layer.g_idx[torch.randperm(K)] if desc_act else layer.g_idx
    scales = (torch.rand(N, count) / top + 0.001).half().float()
    zeros = torch.full((N, count), top / 2) if sym else torch.randint(1, top, (N, count)).float()
    linear = torch.nn.Linear(K, N, bias=False)
    linear.weight.data = (torch.randint(top, (N, K)) - zeros[:, index]) * scales[:, index]
    layer.pack(linear, scales, zeros, index)
    stored = dict(layer.state_dict())
    layer.scales = layer.scales.float()
    return (
        stored,
        layer(torch.eye(K)),
        {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": desc_act},
    )


def awq():
    words, zeros = (torch.randint(-(2**31), 2**31, (rows, N // 8), dtype=torch.int32) for rows in (K, K // 32))
    scales = torch.rand(K // 32, N).half()
    decoded = module("awq", "utils/packing_utils.py")["dequantize_gemm"](words, zeros, scales.float(), 4, 32)
    return {"qweight": words, "qzeros": zeros, "scales": scales}, decoded, {"quant_method": "awq", "version": "gemm"}


def compressed(format, **options):
    arguments, weight = QuantizationArgs(**options), weights()
    rows, columns = arguments.block_structure or (1, arguments.group_size or K)
    rows = N if arguments.strategy == "tensor" else rows
    padded = torch.nn.functional.pad(weight, (0, -K % columns, 0, -N % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    state = {"weight": weight}
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    limits = blocks.amin((1, 3)), blocks.amax((1, 3))
    limits = [each.flatten() for each in limits] if arguments.strategy == "tensor" else limits
    found = calculate_qparams(*limits, arguments, state.get("weight_global_scale"))
    state["weight_scale"], state["weight_zero_point"] = found
    scheme, compressor = (
        QuantizationScheme(targets=["Linear"], weights=arguments),
        BaseCompressor.get_value_from_registry(format),
    )
    stored = compressor.compress(state, scheme)
    groups = {"group_0": {"weights": arguments.model_dump(mode="json")}}
    settings = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    return stored, compressor.decompress(stored, scheme)["weight"].T, settings


def gpt_oss():
    blocks = torch.randint(256, (2, N, K // 32, 16), dtype=torch.uint8)
    scales = torch.randint(118, 128, blocks.shape[:-1], dtype=torch.uint8)
    return {"weight_blocks": blocks, "weight_scales": scales}, convert_moe_packed_tensors(blocks, scales), {}


def main():
    torch.manual_seed(0)
    floats, mx = {"type": "float", "num_bits": 8}, {"type": "float", "group_size": 32, "scale_dtype": torch.uint8}
    layers = {
        "gptq": gptq(4, 32),
        "gptq_symmetric": gptq(4, -1, sym=True),
        "gptq_desc_act": gptq(4, 32, desc_act=True),
        "gptq_short_group": gptq(4, 64, desc_act=True),
        **{f"gptq_{bits}_bits": gptq(bits, 32, desc_act=bits == 8) for bits in (2, 3, 8)},
        "awq": awq(),
        "packed": compressed("pack-quantized", num_bits=4, group_size=32),
        "packed_asymmetric": compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False),
        "packed_8_bits": compressed("pack-quantized", num_bits=8, strategy="channel", symmetric=False),
        "packed_5_bits": compressed("pack-quantized", num_bits=5, group_size=32),
        "int8": compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False),
        "fp8": compressed("float-quantized", strategy="tensor", **floats),
        "fp8_blocks": compressed("float-quantized", strategy="block", block_structure=[24, 64], **floats),
        "nvfp4": compressed(
            "nvfp4-pack-quantized",
            type="float",
            num_bits=4,
            strategy="tensor_group",
            group_size=16,
            scale_dtype=torch.float8_e4m3fn,
        ),
        "mxfp4": compressed("mxfp4-pack-quantized", num_bits=4, **mx),
        "mxfp8": compressed("mxfp8-quantized", num_bits=8, **mx),
        "gpt_oss": gpt_oss(),
    }
    tensors = {}
    for name, (stored, decoded, _) in layers.items():
        tensors |= {f"{name}/{leaf}": tensor.contiguous() for leaf, tensor in (stored | {"decoded": decoded}).items()}
    save_file(tensors, Path(__file__).with_name("layers.safetensors"))
    lines = [f"{json.dumps(name)}: {json.dumps(settings)}" for name, (*_, settings) in layers.items()]
    Path(__file__).with_name("settings.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
