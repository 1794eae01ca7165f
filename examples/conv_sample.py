"""The 22 tests of cuDNN's conv_sample, each checked against the reference on the sample's kind of data.

    python examples/conv_sample.py                                  # all of them, on the first GPU, else the CPU
    python examples/conv_sample.py 4 20 --engine emulator --reduced  # two of them, with few channels and pixels

A large test is compared on a sample of its outputs, corners included. An int8 result must be exact. Most of them
saturate, which would hide a wrong sum, so the same convolution runs again with its int32 sums as the result.
"""

import argparse
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy

import prims
from prims.harness import read_problems


class Test(NamedTuple):
    inputs: int  # channels
    outputs: int
    size: int  # of the square image
    filter: int = 1
    padding: int = 0
    stride: int = 1
    flags: str = ""

    def line(self) -> str:
        c, k, size, f, p, s, flags = self
        return f"conv_sample -c{c} -k{k} -h{size} -w{size} -r{f} -s{f} -pad_h{p} -pad_w{p} -u{s} -v{s} {flags}".strip()

    def reduced(self) -> "Test":
        """The same window, types and layouts, small enough for the emulator."""
        return self._replace(inputs=min(self.inputs, 64), outputs=32, size=min(self.size, self.filter + 3))


_LARGE_FILTERS = [(512, 64, 100, 8, 0), (4096, 64, 64, 4, 1), (512, 64, 100, 8, 1), (512, 64, 128, 13, 1)]
TESTS = [
    # ResNet-50's layers at batch 1, in f32 and then f16.
    Test(2048, 512, 7),
    Test(512, 128, 28),
    Test(512, 1024, 28, stride=2),
    Test(512, 256, 28, stride=2),
    Test(256, 256, 14, filter=3, padding=1),
    Test(256, 1024, 14),
    Test(1024, 256, 14),
    Test(1024, 2048, 14, stride=2),
    Test(1024, 512, 14, stride=2),
    Test(512, 512, 7, filter=3, padding=1),
    Test(512, 2048, 7),
    Test(2048, 512, 7),
    # int8 in vectors of 4 channels, then of 32.
    *(Test(*sizes, flags=f"-filterFormat2 -dataType{type}") for type in (2, 3) for sizes in _LARGE_FILTERS),
    Test(32, 32, 16, filter=5, flags="-n5 -filterFormat2 -dataType3 -transformFromNCHW"),
    Test(1024, 2048, 14, stride=2, flags="-dgrad -fold"),
]


def checks(test: Test) -> Iterator[tuple[str, prims.Operation]]:
    for case in read_problems([test.line()]):
        op, _ = case.problem()
        dtype = op.tensors()[op.result].dtype
        yield f"{dtype} {op.kind}", op
        if isinstance(op, prims.Convolution) and dtype.is_integer:
            yield "s32 sums", op.replace(alpha=1, dst=op.dst.with_dtype("s32"), dst_dtype=None)


def draw(desc: prims.MemoryDesc, rng: numpy.random.Generator) -> numpy.ndarray:
    """The sample's data: floats in [0, 1), and integers from -2 to 2."""
    return rng.random(desc.dims, numpy.float32) if desc.dtype.is_float else rng.integers(-2, 3, desc.dims, numpy.int8)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tests", nargs="*", type=int, help=f"from 0 to {len(TESTS) - 1}; the default is all")
    parser.add_argument("--engine", help="gpu, cpu or emulator")
    parser.add_argument("--reduced", action="store_true", help="at most 64 channels and a few pixels")
    arguments = parser.parse_args(argv)
    if strays := [number for number in arguments.tests if not 0 <= number < len(TESTS)]:
        parser.error(f"there is no test {strays[0]}: they go from 0 to {len(TESTS) - 1}")
    try:
        engine = prims.Engine(arguments.engine)
    except prims.Error as error:
        parser.error(str(error))

    numbers, failed = sorted(set(arguments.tests)) or range(len(TESTS)), set()
    for number in numbers:
        test, rng = TESTS[number].reduced() if arguments.reduced else TESTS[number], numpy.random.default_rng(number)
        print(f"Test {number}: {test.line()}")
        for label, op in checks(test):
            pd = prims.PrimitiveDesc(op, engine)
            inputs = {name: draw(p.desc, rng) for name, p in pd.parameters.items() if not p.is_output}
            report = prims.testing.check(pd, inputs=inputs)
            print(
                f"  {label:16} {'passed' if report else 'FAILED'} on {pd.instance_name}: {report.message}", flush=True
            )
            failed |= set() if report else {number}
    print(f"{len(numbers) - len(failed)} of {len(numbers)} tests passed on {engine.description}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
