"""`torch.compile(model, backend="prims")`. docs/internals/torch.md describes the stages."""

from prims.torch.backend.compiler import compile_graph
from prims.torch.backend.explanation import explain

__all__ = ["compile_graph", "explain"]
