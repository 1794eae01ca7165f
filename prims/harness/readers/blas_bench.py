"""The GEMM lines of hipblaslt-bench and rocblas-bench.

Their matrices are column-major. The same memory read as row-major holds Dᵀ = op(B)ᵀ op(A)ᵀ, which is the product that
a framework asked for: B is `src`, A is `weights`, and a bias runs along the last axis.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from prims.errors import InvalidArguments, Unimplemented
from prims.harness.readers import flags
from prims.harness.readers.benchdnn.driver import tensor
from prims.harness.readers.flags import Values, choice
from prims.harness.readers.products import Matrix, matmul, packed

_TYPES = {f"{name}_r": name for name in ("f16", "bf16", "f32", "f64")}
_TYPES |= {"h": "f16", "s": "f32", "d": "f64", "c": "c64", "z": "c128", "f32_c": "c64", "f64_c": "c128"}
_TYPES |= {"i8_r": "s8", "u8_r": "u8", "i32_r": "s32", "i4_r": "s4", "f4_r": "f4_e2m1"}
_TYPES |= {"f8_r": "f8_e4m3", "f8_fnuz_r": "f8_e4m3fnuz", "bf8_r": "f8_e5m2", "bf8_fnuz_r": "f8_e5m2fnuz"}
_MISSING_TYPES = ("f6_r", "bf6_r", "f16_c", "bf16_c")
_FAST_MATH = {"x": "tf32", "xf32_r": "tf32", "f32_bf16_r": "bf16", "f32_f16_r": "f16"}  # by --compute_type

_COMMON: dict[str, Any] = {"sizem,m": 128, "sizen,n": 128, "sizek,k": 128, "batch_count": 1, "any_stride": False}
_COMMON |= {"alpha": 1.0, "alphai": 0.0, "beta": 0.0, "betai": 0.0, "compute_type": "", "yaml": "", "data": ""}
_COMMON |= {f"{matrix}_type": "" for matrix in "abcd"}
_STEERING = "initialization iters,i cold_iters,j solution_index device workspace function_filter"


def _layouts(leading: int) -> dict[str, int]:
    return {f"ld{matrix}": leading for matrix in "abcd"} | {f"stride_{matrix}": leading**2 for matrix in "abcd"}


_ROCBLAS = _COMMON | _layouts(128) | {"function,f": "", "precision,r": "f32_r", "math_mode": 0}
_ROCBLAS |= {"transposeA": "N", "transposeB": "N"}
_ROCBLAS |= dict.fromkeys(("outofplace", "HMM", "atomics_allowed", "atomics_not_allowed", "fortran"), False)
_ROCBLAS |= dict.fromkeys(("log_function_name", "log_datatype", "z,z"), False)
_ROCBLAS_STEERING = f"""{_STEERING} init verify,v test,t algo flags api parallel_devices use_hipblaslt name_filter
    flush_batch_count flush_memory_size kl ku incx incy incb stride_x stride_y side uplo diag"""
_ROCBLAS_GEMMS = [f"gemm{batched}{ex}" for batched in ("", "_batched", "_strided_batched") for ex in ("", "_ex")]

_HIPBLASLT = _COMMON | _layouts(0) | {"function,f": "matmul", "precision,r": "f16_r", "transA": "N", "transB": "N"}
_HIPBLASLT |= {"activation_type": "none", "activation_arg1": 0.0, "activation_arg2": math.inf, "batch_mode": 0}
_HIPBLASLT |= {"bias_type": "default", "bias_stride": 0, "compute_input_typeA": "", "compute_input_typeB": ""}
_HIPBLASLT |= {f"scale{matrix}": 0 for matrix in "ABCD"} | {"int4_encoding": "signed"}
_BEYOND_PRIMS = ("grouped_gemm", "gradient", "use_e", "amaxD", "amaxScaleA", "amaxScaleB")
_HIPBLASLT |= dict.fromkeys((*_BEYOND_PRIMS, "bias_vector", "scaleAlpha_vector", "swizzleA", "swizzleB"), False)
_HIPBLASLT |= dict.fromkeys(("HMM", "verify,v", "ulp", "adaptive", "use_user_args", "c_equal_d", "flush"), False)
_HIPBLASLT |= dict.fromkeys(("log_function_name", "print_kernel_info", "use_gpu_timer", "dump_matrix"), False)
_HIPBLASLT_STEERING = f"""{_STEERING} lde stride_e scale_type aux_type bias_source algo_method api_method rotating wgm
    requested_solution skip_slow_solution_ratio splitk cotenant-cus cotenant-max-occupancy sm_count_target
    streamk_tile_scheduling hybrid_assignment_policy uniform_summation_order adaptive_warmup_time adaptive_sample_time
    adaptive_measure_time adaptive_max_measure_time adaptive_min_iters adaptive_max_iters adaptive_noise_threshold
    adaptive_stability_threshold adaptive_stability_window adaptive_stability_interval"""
# By --scaleA and --scaleB: the elements along K that share a scale, and its type. 1001 is 3, swizzled.
_BLOCK_SCALES = {3: (32, "e8m0"), 4: (16, "e8m0"), 5: (32, "f8_e4m3"), 6: (16, "f8_e4m3"), 1001: (32, "e8m0")}
_BLOCK_SCALES |= {
    first + step: (32 << step, name) for first, name in ((1006, "bf16"), (1012, "f16")) for step in (0, 1, 2)
}


def rocblas(words: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    values = _parse("rocblas-bench", words, _ROCBLAS, _ROCBLAS_STEERING)
    if not (function := values["function"].removeprefix("testing_")):
        raise InvalidArguments("rocblas-bench needs a function, such as -f gemm")
    if function not in _ROCBLAS_GEMMS:
        raise Unimplemented(f"of rocblas-bench's functions, only {', '.join(_ROCBLAS_GEMMS)} are read, not {function}")
    if not function.endswith("_ex"):  # these have one type, A's
        values |= {f"{matrix}_type": values["a_type"] for matrix in "bcd"}
    if not (function.endswith("_ex") and values["outofplace"]):
        values |= {"ldd": values["ldc"], "stride_d": values["stride_c"]}
    if "batched" not in function:
        values["batch_count"] = 1
    # It leaves the batch strides of A and B as given, even where the matrices then overlap.
    exact = "" if "strided" not in function else "abd" if values["any_stride"] else "ab"
    values |= {f"stride_{matrix}": 0 for matrix in "abd" if "strided" not in function}
    fields = _gemm(values | {"transA": values["transposeA"], "transB": values["transposeB"]}, exact)
    if values["math_mode"] == 1 and _type(values, "a_type") == "f32":
        fields["attr"]["fpmath"] = "tf32"
    yield "", fields


def hipblaslt(words: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    if "--grouped_gemm" in words:  # its sizes are lists, which would not parse
        raise Unimplemented("hipblaslt-bench's --grouped_gemm is not read")
    values = _parse("hipblaslt-bench", words, _HIPBLASLT, _HIPBLASLT_STEERING)
    choice("--function", values["function"], {"matmul": None})
    for name in _BEYOND_PRIMS:
        if values[name]:
            raise Unimplemented(f"hipblaslt-bench's --{name} is not read")
    for matrix in "AB":
        if values[name := f"compute_input_type{matrix}"] and _type(values, name) != _type(
            values, f"{matrix.lower()}_type"
        ):
            raise Unimplemented(f"prims does not cast an operand before the product, as --{name} asks")
    if _type(values, "a_type") == "s4" and values["int4_encoding"] not in ("signed", "0"):
        raise Unimplemented(f"--int4_encoding {values['int4_encoding']} is not read")

    fields = _gemm(values, "abd" if values["any_stride"] and not values["batch_mode"] else "")
    attr, batch = fields["attr"], [values["batch_count"]] * (values["batch_count"] != 1)
    for name, matrix in (("weights", "A"), ("src", "B")):
        if values[f"swizzle{matrix}"]:
            fields[name] = packed(fields[name])
        if mode := values[f"scale{matrix}"]:
            attr.setdefault("scales", {})[name] = _scale(matrix, mode, len(batch))
    if values["scaleD"]:
        attr.setdefault("scales", {})["dst"] = {}

    row = [*(1 for _ in batch), 1, values["sizem"]]
    if values["scaleAlpha_vector"]:
        attr["post_ops"].insert(0, {"binary": {"alg": "mul", "desc": tensor(row, "f32")}})
    if values["bias_vector"]:
        dtype = _type(values, "d_type" if values["bias_type"] == "default" else "bias_type")
        bias = tensor([*batch, *row[-2:]] if values["bias_stride"] else row, dtype)
        if values["alpha"] == 1 and not values["scaleAlpha_vector"]:
            fields["bias"] = bias
        else:  # alpha does not multiply it
            attr["post_ops"].append({"binary": {"alg": "add", "desc": bias}})
    clamp = {"alg": "clip", "alpha": values["activation_arg1"], "beta": values["activation_arg2"]}
    activations = {"relu": {"alg": "relu"}, "gelu": {"alg": "gelu_tanh"}, "swish": {"alg": "swish"}, "clamp": clamp}
    activations |= {"sigmoid": {"alg": "logistic"}, "none": {}}
    if activation := choice("--activation_type", values["activation_type"], activations):
        attr["post_ops"].append({"eltwise": activation})
    yield "", fields


def _parse(program: str, words: Sequence[str], defaults: Values, ignored: str) -> dict[str, Any]:
    values = flags.parse(program, ["--batch_count" if word == "--batch" else word for word in words], defaults, ignored)
    if values["yaml"] or values["data"]:
        raise Unimplemented(f"{program}'s files of problems are not read, only its flags")
    return values


def _type(values: Values, flag: str) -> str:
    if (name := (values[flag] or values["precision"]).lower()) in _MISSING_TYPES:
        raise Unimplemented(f"prims has no type for {name}")
    return choice(f"--{flag if values[flag] else 'precision'}", name, _TYPES)


def _gemm(values: Values, exact: str) -> dict[str, Any]:
    """Both programs raise a stride that is too small, but for the batch strides of the matrices in `exact`."""
    m, n, k = (values[f"size{axis}"] for axis in "mnk")

    def stored(matrix: str, rows: int, columns: int) -> Matrix:
        dtype, letter = _type(values, f"{matrix}_type"), values.get(f"trans{matrix.upper()}", "N").upper()
        is_transposed = choice(f"the transposition of {matrix.upper()}", letter, {"N": False, "T": True, "C": True})
        if dtype.startswith("c") and (letter == "C" or values["alphai"] or values["betai"]):
            raise Unimplemented("a conjugated operand, or a complex alpha or beta, is not read")
        rows, columns = (columns, rows) if is_transposed else (rows, columns)
        leading, step = max(values[f"ld{matrix}"], rows), values[f"stride_{matrix}"]
        return Matrix(dtype, is_transposed, leading, step if matrix in exact else max(step, leading * columns))

    if _type(values, "c_type") != _type(values, "d_type"):
        raise InvalidArguments(
            f"C is {_type(values, 'c_type')} and D {_type(values, 'd_type')}, but they need one type"
        )
    matrices = stored("b", k, n), stored("a", m, k), stored("d", m, n)
    fields = matmul(n, m, k, matrices, values["batch_count"], values["alpha"], values["beta"])
    if mode := _FAST_MATH.get(values["compute_type"]):
        fields["attr"]["fpmath"] = mode
    return fields


def _scale(matrix: str, mode: int, first_axis: int) -> dict[str, Any]:
    if mode in (1, 2):  # a scalar, or one for each row of op(A) or column of op(B)
        return {"axes": [first_axis + (matrix == "A")] * (mode - 1)}
    if mode not in _BLOCK_SCALES:
        raise Unimplemented(
            f"--scale{matrix} {mode} is not read. These are: 1, 2, {', '.join(map(str, _BLOCK_SCALES))}"
        )
    block, dtype = _BLOCK_SCALES[mode]
    groups = [1] * first_axis + ([block, 1] if matrix == "A" else [1, block])
    return {"axes": list(range(len(groups))), "groups": groups, "dtype": dtype}
