"""From kernel source to a binary for any target, through the disk cache and with no GPU."""

from prims.runtime.compilers.binary import Binary, Resources
from prims.runtime.compilers.driver import compile_count, compile_kernel, is_cached

__all__ = ["Binary", "Resources", "compile_count", "compile_kernel", "is_cached"]
