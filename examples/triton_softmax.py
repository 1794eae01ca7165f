"""A Triton kernel as a prims plugin. Run as a script on a GPU, it checks the kernel against the reference."""

import contextlib
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import prims
from prims.memory.libraries import library_of

PYTORCH: Any = library_of(torch.empty(0))
LONGEST_ROW = 16384  # one program keeps a whole row in registers


@triton.jit
def softmax_rows(src, dst, length, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    columns = tl.arange(0, BLOCK)
    at, is_inside = tl.program_id(0).to(tl.int64) * length + columns, columns < length
    x = tl.load(src + at, is_inside, float("-inf")).to(tl.float32)
    terms = libdevice.exp(x - tl.max(x, 0))
    tl.store(dst + at, terms / tl.sum(terms, 0), is_inside)


class TritonSoftmax(prims.Impl):
    name, kind, engines = "triton:softmax", "softmax", ("gpu",)

    def init(self, op: prims.Softmax, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        prims.require(op.is_forward and not op.log and not op.inf_as_zero, "only plain forward softmax")
        prims.require(op.src.dtype.name in ("f16", "bf16", "f32"), "src is {}", op.src.dtype)
        is_row_major = op.src == op.dst == prims.MemoryDesc(op.src.dims, op.src.dtype)
        prims.require(is_row_major and op.axis == op.src.ndim - 1, "needs the last axis of row-major tensors")
        length = op.src.dims[-1]
        rows, block = op.src.size // length, triton.next_power_of_2(length)
        prims.require(length <= LONGEST_ROW and rows < 2**31, "{} rows of {} are too many or too long", rows, length)

        def bind(args: dict[str, prims.Memory]) -> list[torch.Tensor]:
            return [args[name].borrowed(PYTORCH).to_array() for name in ("src", "dst")]

        def launch(tensors: list[torch.Tensor], stream: int) -> None:
            device = tensors[0].get_device()
            with torch.cuda.device(device), PYTORCH.on_stream(device, stream):  # Triton launches on PyTorch's stream
                softmax_rows[(rows,)](*tensors, length, BLOCK=block, num_warps=max(1, min(16, block // 256)))

        return prims.Plan([prims.Call(launch, pool=no_pool, bind=bind)])


def no_pool() -> Any:
    """It allocates nothing, so a graph's replay may capture it as it is."""
    return contextlib.nullcontext


if __name__ == "__main__":
    accepted = prims.testing.check_impl(TritonSoftmax, "gpu", count=8)
    print(f"{TritonSoftmax.name} is right on the {len(accepted)} problems that it accepts")
