"""Writing the epilogue struct that "common/epilogue.cuh" describes."""

import functools

from prims.codegen.pieces import Piece, Type, scalar, type_name
from prims.dispatch.plan import Struct, Value
from prims.memory import DType

_TEMPLATE = """{{
    using Real = {real};
    using Value = {value};
    {members}

    template <class At>
    PRIMS_INLINE void prefetch(const At& at) const {{{prefetches} }}

    template <class T, int N, class At>
    PRIMS_INLINE auto apply(const Array<T, N>& values, const At& at, int count) const {{
        {body}
    }}
}}"""
_LOOP = """{loads}Array<Real, N> finished;
#pragma unroll
        for (int i = 0; i < N; ++i) {{
            Real x = convert<Real>({value});
            {steps}
            finished[i] = x;
        }}
        return finished;"""

# Sizes are no part of the text. One that is kept also keeps its hash, which the caches of kernel source ask for.
_struct = functools.lru_cache(maxsize=256)(_TEMPLATE.format)


class EpilogueWriter:
    """Collects the steps of an epilogue. Members are numbered, so no name of the user's reaches the source.

    All of a run's loads come first, so that they are in flight together, and so that the output may be an operand.
    """

    def __init__(self, real: DType | Type, output: Piece, value_type: DType | Type | None = None) -> None:
        self._real, self._value_type = real, value_type or real
        self._members = [f"{output.type} output;"]
        self._values: list[Value] = [output.value]
        self._loads: list[str] = []
        self._prefetches = ""
        self._value = "values[i]"
        self._steps: list[str] = []
        self._headers = ["common/epilogue.cuh", *output.headers]
        self._reads: tuple[frozenset[int], ...] = ()

    def operand(self, piece: Piece, type: str = "Real") -> str:
        """Adds a tensor to read, and returns the expression for its current element."""
        name = self._member(piece.type, "operand", piece.value)
        self._reads += piece.reads
        self._headers += piece.headers
        self._prefetches += f" {name}.prefetch(at);"
        self._loads.append(f"const auto {name}_run = {name}.load_run<{type}, N>(at, count);")
        return f"{name}_run[i]"

    def subtract(self, offsets: Piece, dtype: DType) -> None:
        """Subtracts a zero-point compensation from an integer accumulator, exactly, before anything is rounded."""
        wrapping = dtype.name if dtype.is_float else f"u{dtype.bits}"
        self._value = f"{dtype.name}({wrapping}(values[i]) - {self.operand(offsets, wrapping)})"
        self._headers += offsets.headers

    def constant(self, value: float) -> str:
        """Adds a launch argument, so that other values reuse the kernel, and returns its name."""
        return self._member("Component<Real>", "constant", scalar(value, self._real))

    def step(self, expression: str, header: str | None = None) -> None:
        """Adds `x = expression`."""
        self._steps.append(f"x = {expression};")
        self._headers += [header] if header else []

    def finish(self) -> Piece:
        loads = "".join([load + "\n        " for load in self._loads])
        real, body = type_name(self._real) if self._steps or not self._loads else "f64", "return values;"
        if self._steps or self._loads:
            body = _LOOP.format(loads=loads, value=self._value, steps="\n            ".join(self._steps))
        members, value = "\n    ".join(self._members), type_name(self._value_type)
        text = _struct(real=real, value=value, members=members, prefetches=self._prefetches, body=body)
        return Piece(text, Struct(self._values), tuple(self._headers), self._reads)

    def _member(self, type: str, role: str, value: Value) -> str:
        name = f"{role}{len(self._members)}"
        self._members.append(f"{type} {name};")
        self._values.append(value)
        return name
