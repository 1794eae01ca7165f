import pytest

import prims
from prims import testing
from prims.harness import read_problems


@pytest.mark.parametrize(("fpmath", "operand"), [("strict", "f32"), ("any", "f16")])
def test_fpmath_moves_an_int8_network_to_the_tensor_cores(fpmath, operand):
    line = f"--rnn --alg=vanilla_lstm --cfg=u8u8u8u8 --scaling=per_oc --attr-fpmath={fpmath} t3mb16sic64"
    op, attr = read_problems([line])[0].problem()
    pd = prims.PrimitiveDesc(op, "emulator:sm_80", attr)
    assert {each.op.weights.dtype.name for each in pd.plan.nested() if each.op.kind == "matmul"} == {operand}
    report = testing.check(pd)
    assert report, report.message
