"""The back end that Dynamo calls. AOTAutograd turns its graph into ATen graphs for inference, or for both passes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.utils.checkpoint import CheckpointPolicy

from prims.errors import InvalidArguments, unknown
from prims.runtime.engine import Engine
from prims.torch.backend.compiled import Compiled
from prims.torch.backend.constants import FILLS, is_random
from prims.torch.backend.layouts import tensors_of
from prims.torch.backend.lowering import LOWERINGS
from prims.torch.backend.pairing import pair
from prims.torch.backend.partition import Pass
from prims.torch.backend.replacements import keep_whole

aten = torch.ops.aten

_OPTIONS = ("freeze", "engine")
_DECOMPOSED = ("_fused_rms_norm", "_batch_norm_with_update_functional", "_batch_norm_no_update", "batch_norm_backward")
_UNDECOMPOSED = (
    *(aten.native_layer_norm_backward, aten.native_group_norm_backward, aten.nll_loss_forward, aten.nll_loss_backward),
    *(aten._scaled_dot_product_flash_attention_for_cpu, aten.bernoulli, aten.take),
)


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """`torch.compile(model, backend="prims")`. A `mode` is Inductor's to interpret, and changes nothing here."""
    return Compiler(options or {}).compile(module, example_inputs)


class Compiler:
    def __init__(self, options: Mapping[str, Any], compiled: type[Compiled] = Compiled) -> None:
        for name in options.keys() - set(_OPTIONS):
            raise unknown("option", name, _OPTIONS)
        self._freezes, self._engine, self._compiled = options.get("freeze", False), options.get("engine"), compiled
        if not isinstance(self._freezes, bool):
            raise InvalidArguments(f"the option freeze is True or False, not {self._freezes!r}")
        self._visible = 0  # how many of the forward pass's results are not just saved

    def compile(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        keep_whole(module)
        return aot_autograd(**self.stages())(module, example_inputs)

    def stages(self) -> dict[str, Any]:
        """As the keywords of AOTAutograd."""
        return {
            "decompositions": _decompositions(),
            "keep_inference_input_mutations": True,
            "inference_compiler": self._inference,
            "partition_fn": self._partition,
            "fw_compiler": self._forward,
            "bw_compiler": functools.partial(self._compile, is_backward=True),
        }

    def _partition(self, joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        self._visible = num_fwd_outputs
        self._pair(joint)
        with functorch_config.patch(activation_memory_budget=_budget_that_saves_draws(joint)):
            return min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)

    def _inference(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
        self._pair(module)
        return self._compile(module, inputs, frozen=_weights(module) if self._freezes else ())

    def _forward(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
        results = module.graph.find_nodes(op="output")[0].args[0]
        return self._compile(module, inputs, saved=range(self._visible, len(results)))

    def _pair(self, module: fx.GraphModule) -> None:
        """Also picks the device for both passes: that of the first tensor on a GPU, if there is one."""
        devices = (fake.device for node in module.graph.nodes for fake in tensors_of(node))
        self._device = next((device for device in devices if device.type == "cuda"), torch.device("cpu"))
        pair(module, self._device)

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Compiled:
        name = "cpu" if self._device.type == "cpu" else f"gpu:{self._device.index}"
        return self._compiled(Pass(module, Engine(self._engine or name), self._device, **options))


def _budget_that_saves_draws(joint: fx.GraphModule) -> float:
    """To meet a memory budget the partitioner would draw again, and only in a checkpoint does it restore the generator.

    So the other draws are marked to be saved. It ignores the marks under a budget of exactly 0.
    """
    budget, draws = functorch_config.activation_memory_budget, [node for node in joint.graph.nodes if is_random(node)]
    if budget == 1 or not draws:
        return budget
    for node in draws:
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    return budget or 1e-9


def _weights(module: fx.GraphModule) -> list[int]:
    """The positions of the parameters and buffers that the graph does not write."""
    metadata = TracingContext.get().fw_metadata
    assert metadata is not None
    return [position for position in metadata.static_input_indices if not metadata.input_info[position].mutates_data]


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Into core ATen, but for what we keep whole."""
    table = dict(core_aten_decompositions())
    table |= get_decompositions([getattr(aten, name) for name in _DECOMPOSED if hasattr(aten, name)])
    kept = {*LOWERINGS, *FILLS}
    return {op: rule for op, rule in table.items() if op not in kept and op.overloadpacket not in _UNDECOMPOSED}
