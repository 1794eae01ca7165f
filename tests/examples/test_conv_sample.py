import runpy
from pathlib import Path
from types import SimpleNamespace

import prims
from prims.harness import read_problems

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "conv_sample.py")))
ORIGINAL = Path(__file__).with_name("conv_sample_lines.txt")  # how NVIDIA runs the sample's tests


def test_all_22_pass_when_reduced(capsys):
    assert example.main(["--reduced", "--engine", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "22 of 22 tests passed" in out and out.count("s32 sums") == 9


def test_int8_passes_on_kernels():
    assert example.main(["20", "--reduced", "--engine", "emulator"]) == 0


def test_one_wrong_sum_fails_it(capsys):
    class OffByOne(prims.Impl):
        name, kind, engines = "t:off_by_one", "convolution", ("cpu",)

        def init(self, op, attr, target):
            prims.require(op.dst.dtype.name == "s32", "only the sums")

            def run(args, stream):
                sums = prims.ops.convolution(*(args[n].to_numpy().astype("f8") for n in op.factors), flip=op.flip)
                sums[0, 3, 1, 2] += 1
                args["dst"].assign(sums.astype("i4"))

            return prims.Plan([prims.Call(run)])

    with prims.dispatch.registry.registered(OffByOne):
        assert example.main(["20", "--reduced", "--engine", "cpu"]) == 1
    assert "FAILED on t:off_by_one: dst[0, 3, 1, 2]" in capsys.readouterr().out


def test_they_are_the_samples_own():
    def fields(lines):
        return [[case.fields for case in read_problems([line])] for line in lines]

    assert fields(test.line() for test in example.TESTS) == fields(ORIGINAL.read_text().splitlines())
