"""The kinds by name: the built-in ones, and those of the entry-point group `prims.kinds`."""

import functools
import importlib

from prims import plugins
from prims.errors import unknown
from prims.kinds.operation import Operation

# A kind is the class NAME, in CamelCase, of the module NAME in its folder of prims.kinds.
_FOLDERS = {
    "": ("composite", "rnn", "sdpa"),
    "conv.": ("convolution", "deconvolution", "filter", "pointwise_depthwise"),
    "elementwise.": ("binary", "concat", "eltwise", "fused", "prelu", "reorder", "shuffle", "sum", "zero_pad"),
    "gemm.": ("gated_mlp", "gemm", "grouped_matmul", "inner_product", "matmul", "moe", "projection", "sparse_matmul"),
    "indexing.": ("gather", "pad", "rope", "rope_qkv", "scatter"),
    "logits.": ("cross_entropy", "sample", "top_k"),
    "reduce.": ("batch_normalization", "group_normalization", "layer_normalization", "reduction", "softmax"),
    "stencil.": ("lrn", "pooling", "resampling"),
}
_MODULES = {name: f"prims.kinds.{folder}{name}" for folder, names in _FOLDERS.items() for name in names}
_FUSED = {"composite", "fused", "projection", "rope_qkv"}  # only fusions make these
BUILT_IN = tuple(sorted(_MODULES.keys() - _FUSED))  # those that users describe


def kind_names() -> list[str]:
    return sorted({*_MODULES, *_plugin_kinds()})


def is_kind(name: object) -> bool:
    """For a built-in kind, this imports no plugin."""
    return name in tuple(_MODULES) or name in kind_names()


def module_of(name: str) -> str:
    """The module of a built-in kind within prims.kinds, as in "stencil.lrn"."""
    return _MODULES.get(name, name).removeprefix("prims.kinds.")


def kind_class(name: str) -> type[Operation]:
    """The descriptor class of a kind."""
    if name in _MODULES:
        return getattr(importlib.import_module(_MODULES[name]), name.title().replace("_", ""))
    if name in _plugin_kinds():
        return _plugin_kinds()[name]
    raise unknown("kind", name, kind_names())


@functools.cache
def _plugin_kinds() -> dict[str, type[Operation]]:
    loaded = [plugins.load(entry, _check) for entry in plugins.declared("prims.kinds")]
    return {plugin.value.kind: plugin.value for plugin in loaded if not plugin.error}


def _check(value: object) -> None:
    if not (isinstance(value, type) and issubclass(value, Operation) and hasattr(value, "kind")):
        raise TypeError(f"{value!r} is not a subclass of prims.Operation with a `kind`")
