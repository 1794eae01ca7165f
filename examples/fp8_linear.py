"""An fp8 linear layer: quantize the weights, pack them once, then serve any number of rows with no further compile."""

import sys
from typing import Any

import numpy

import prims
from prims import Memory, MemoryDesc, ops, post_ops
from prims.runtime.compilers import compile_count

FP8_LARGEST = 448
SCALES = prims.Attr(scales={"src": prims.Scale(axes=(0,)), "weights": prims.Scale(axes=(1,))})


def quantize(values: Any, axis: int) -> tuple[Any, Any]:
    """A matrix in fp8, and the scale for each index of `axis`. It runs wherever `values` lives."""
    to_scale = prims.Attr([post_ops.Eltwise("linear", 1 / FP8_LARGEST), post_ops.Eltwise("clip", 1e-30)])  # never 0
    scales = ops.reduction(ops.eltwise(values, "abs"), "max", 1 - axis, dtype="f32", attr=to_scale)
    dividing = prims.Attr(scales={"dst": prims.Scale(axes=(axis,))})
    return ops.reorder(values, dtype="f8_e4m3", attr=dividing, dst_scale=scales), scales


def layer_op(rows: int, weights: MemoryDesc) -> prims.Matmul:
    return prims.Matmul(MemoryDesc((rows, weights.dims[0]), "f8_e4m3"), weights, dst_dtype="bf16")


class Fp8Linear:
    """y = x @ weights, with a scale for each row of x and each column of the weights."""

    def __init__(self, weights: Any, engine: prims.Engine) -> None:
        values, scales = (Memory.of(array).to(engine.device) for array in quantize(weights, axis=1))
        # The layout chosen for "any" does not depend on the number of rows, so any number will do to ask for it.
        pd = prims.PrimitiveDesc(layer_op(1, MemoryDesc(values.desc.dims, "f8_e4m3", "any")), engine, SCALES)
        self.weights, self.scales, self.engine = ops.reorder(values, pd.desc("weights")), scales, engine

    def __call__(self, x: Any) -> Memory:
        values, scales = (Memory.of(array).to(self.engine.device) for array in quantize(x, axis=0))
        y = ops.matmul(values, self.weights, dtype="bf16", attr=SCALES, src_scale=scales, weights_scale=self.scales)
        return Memory.of(y)

    def warm_up(self, most_rows: int) -> int:
        """Loads every kernel that up to `most_rows` rows can reach, and returns how many instances that is."""
        instances = set()
        for rows in range(1, most_rows + 1):
            pd = prims.PrimitiveDesc(layer_op(rows, self.weights.desc), self.engine, SCALES)
            prims.Primitive(pd)
            instances.add(pd.instance_name)
        return len(instances)


def main() -> int:
    engine, rng = prims.Engine(), numpy.random.default_rng(0)
    inputs, outputs, most_rows = (4096, 4096, 4096) if engine.kind == "gpu" else (256, 128, 64)
    weights = rng.standard_normal((inputs, outputs), numpy.float32)
    layer = Fp8Linear(weights, engine)
    print(f"On {engine.description}, the weights are packed as {layer.weights.desc}")

    before = compile_count()
    instances = layer.warm_up(most_rows)
    warm = compile_count()
    print(f"1 to {most_rows} rows take {instances} instances and {warm - before} compiles")

    errors = []
    for rows in (1, 2, 7, 16, 33, most_rows // 4 + 1, most_rows):
        x = rng.standard_normal((rows, inputs), numpy.float32)
        exact = x @ weights
        errors.append(numpy.linalg.norm(layer(x).to_numpy().astype("f4") - exact) / numpy.linalg.norm(exact))
        print(f"{rows:5} rows: {errors[-1]:.1%} from the f32 product")
    print(f"Compiles while serving: {compile_count() - warm}")
    return 0 if all(error < 0.05 for error in errors) and compile_count() == warm else 1  # fp8 keeps four bits


if __name__ == "__main__":
    sys.exit(main())
