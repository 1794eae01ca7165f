"""ATen's operators as calls of `prims.ops`. Importing a module here adds its lowerings to the table."""

from prims.torch.backend.lowering import (
    attention,
    indexing,
    normalizations,
    operators,
    pointwise,
    products,
    reductions,
    stencils,
    views,
)
from prims.torch.backend.lowering.table import LOWERINGS, PAIRED, Context

__all__ = [
    "LOWERINGS",
    "PAIRED",
    "Context",
    "attention",
    "indexing",
    "normalizations",
    "operators",
    "pointwise",
    "products",
    "reductions",
    "stencils",
    "views",
]
