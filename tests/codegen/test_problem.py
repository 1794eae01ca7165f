import prims
from prims import codegen, post_ops

X = prims.MemoryDesc((4, 8), "f32")


def test_each_replaced_accessor_is_kept_and_the_original_problem_is_unchanged():
    attr = prims.Attr([post_ops.Binary("add", X, "a"), post_ops.Binary("mul", X, "b")])
    plain = codegen.Problem(prims.Eltwise(X, "relu"), attr)
    first, second = (codegen.Piece(name, prims.Struct(())) for name in ("First", "Second"))
    both = plain.with_accessor("a", first).with_accessor("b", second)
    assert "First operand" in both.epilogue().type and "Second operand" in both.epilogue().type
    assert "First" not in plain.epilogue().type
