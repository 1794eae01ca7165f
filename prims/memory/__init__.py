"""Data types, layouts, and zero-copy access to other libraries' arrays."""

from prims.memory.desc import MemoryDesc
from prims.memory.dtypes import DType, DTypeLike, as_dtype
from prims.memory.libraries import HOST
from prims.memory.memory import Memory
from prims.memory.wrap import as_memory

__all__ = ["HOST", "DType", "DTypeLike", "Memory", "MemoryDesc", "as_dtype", "as_memory"]
