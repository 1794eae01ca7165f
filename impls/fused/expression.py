"""Writing the struct Expression that "fused/expression.cuh" describes."""

import collections
from collections.abc import Iterable, Mapping, Sequence

import prims
from prims import codegen
from prims.dispatch.plan import Value
from prims.kinds.algorithms import COARSE
from prims.kinds.elementwise.expression import BACKWARD, Step
from prims.kinds.elementwise.fused import Fused
from prims.memory import dtypes

_COMBINES = {"reduce_sum": "Add", "reduce_mul": "Mul", "reduce_max": "Max", "reduce_min": "Min"}
_OWN_FUNCTIONS = ("fast_exp", "select", "shrunk_square", "variance", "rstd")
_ENDS_IN_NO_PRODUCT = ("abs", "add", "clip", "div", "floor", "linear", "max", "min", "round", "select", "sub")

Store = tuple[int, codegen.Piece]
"""A value, and the accessor or epilogue that it goes to."""


def resident(op: Fused, loads: Mapping[int, codegen.Piece], stores: Sequence[Store]) -> codegen.Piece:
    """For a loop that holds whole rows, so that each value is computed once. `loads` has an accessor for each source.

    A result may overwrite a source, so those come first, unless rows share them. All else comes as late, and each
    store as early, as the reductions allow, which keeps the fewest values in registers across them.
    """
    writer, waiting = _Writer(op, loads), dict(enumerate(stores))
    varies = {value: op.varies(dst) for value, dst in zip(op.results, op.dsts, strict=True)}
    late = [value for value, src in enumerate(op.srcs) if op.axes and op.varies(src) and src.dims != op.dims]
    writer.compute([value for value in loads if value not in late])
    writer.request(late)
    for totals in [*op.rounds, []]:
        for index, (value, output) in list(waiting.items()):
            if writer.is_ready(value):
                writer.compute([value])
                writer.store(value, output, varies[value])
                del waiting[index]
        if totals:
            writer.compute([op.numbered[total].operands[0] for total in totals])
            writer.reduce(totals)
    return writer.finish()


def elementwise(op: Fused, loads: Mapping[int, codegen.Piece], stores: Sequence[Store]) -> codegen.Piece:
    """Only these results, which need no reduction."""
    writer = _Writer(op, loads)
    writer.compute([value for value, _ in stores])
    for value, output in stores:
        writer.store(value, output, varies=True)
    return writer.finish()


def streaming(
    op: Fused,
    loads: Mapping[int, codegen.Piece],
    per_element: Sequence[Store],
    per_row: Sequence[Store],
    meanwhile: Sequence[Store] = (),
) -> codegen.Piece:
    """For a loop that goes through a row once for each round of reductions that `loads` has no totals of.

    If that is one round, it can store elements `meanwhile`.
    """
    writer = _Writer(op, loads)
    needed = op.needed([value for value, _ in (*per_element, *per_row)], loads)
    for totals in op.rounds:
        if totals := [total for total in totals if total in needed]:
            writer.reduce(totals, meanwhile)
    writer.compute([value for value, _ in per_row])
    if per_element:
        writer.store_elements(per_element)
    for value, output in per_row:
        writer.store(value, output, varies=False)
    return writer.finish()


def held_across_reductions(op: Fused) -> int:
    """The most values with an element for each index that `resident` keeps in registers while it reduces."""
    done = {value for value, src in enumerate(op.srcs) if src.dims == op.dims}
    most = 0
    for index, totals in enumerate(op.rounds):
        done |= set(op.needed(totals))
        later = op.needed([*op.results, *[total for rest in op.rounds[index + 1 :] for total in rest]], done)
        read = {operand for value in later if value in op.numbered for operand in op.numbered[value].operands}
        most = max(most, len(read & done & op.varying))
    return most


class _Writer:
    """Members and variables are numbered, and constants are launch arguments, so alike expressions share a kernel."""

    def __init__(self, op: Fused, loads: Mapping[int, codegen.Piece]) -> None:
        self._op, self._loads = op, loads
        self._members: dict[str, tuple[str, Value]] = {}
        self._headers = {"fused/expression.cuh": None}
        self._lines: list[str] = []
        self._indent, self._done, self._requested = 2, set[int](), set[int]()
        wide = [value for value in op.results if op.numbered[value].dtype.bits > 16]
        narrow = [value for value in op.results if value not in wide]  # the others see them rounded
        self._precise = op.exact | set(
            op.needed(wide, narrow)
        )  # the last bits of the others are lost in 16-bit results
        self._users = collections.defaultdict[int, list[Step]](list)
        for step in op.steps:
            for operand in step.operands:
                self._users[operand].append(step)

    def is_ready(self, value: int) -> bool:
        """Whether it waits for no reduction."""
        return not any(each in totals for each in self._missing([value]) for totals in self._op.rounds)

    def compute(self, values: Iterable[int]) -> None:
        for value in self._missing(values):
            varies = _bool(value in self._op.varying)
            if value in self._requested:
                self._add(f"const auto v{value} = request{value}();")
            elif value in self._loads:
                self._add(f"const auto v{value} = loop.template load<{varies}>({self._tensor(self._loads[value])});")
            else:
                function = f"[&](int i) {{ return {self._element(value)}; }}"
                self._add(f"const auto v{value} = loop.template map<{varies}>({function});")
            self._done.add(value)

    def request(self, values: Sequence[int]) -> None:
        for value in values:
            self._add(f"const auto request{value} = loop.request({self._tensor(self._loads[value])});")
        self._requested.update(values)

    def reduce(self, totals: Sequence[int], stores: Sequence[Store] = ()) -> None:
        steps, name = [self._op.numbered[total] for total in totals], f"totals{totals[0]}"
        terms = [step.operands[0] for step in steps]
        outside = self._open(
            f"const auto {name} = loop.reduce(reduce::{_COMBINES[steps[0].op]}(), ",
            [*terms, *[value for value, _ in stores]],
        )
        for value, output in stores:
            self.store(value, output, varies=True)
        self._add(f"return loop.terms({', '.join(f'v{term}' for term in terms)});")
        self._close(outside)
        for index, total in enumerate(totals):
            self._add(f"const auto v{total} = {name}[{index}];")
        self._done.update(totals)

    def store(self, value: int, output: codegen.Piece, varies: bool) -> None:
        self._add(f"loop.template store<{_bool(varies)}>({self._tensor(output)}, v{value});")

    def store_elements(self, stores: Sequence[Store]) -> None:
        outside = self._open("loop.for_each(", [value for value, _ in stores])
        for value, output in stores:
            self.store(value, output, varies=True)
        self._close(outside)

    def finish(self) -> codegen.Piece:
        prefetches = [
            f"        loop.template prefetch<{_bool(value in self._op.varying)}>({self._tensor(piece)});"
            for value, piece in self._loads.items()
        ]
        lines = [f"    {type} {name};" for name, (type, _) in self._members.items()]
        for name, body in (("prefetch", prefetches), ("operator()", self._lines)):
            lines += [
                "",
                f"    template <class Loop> PRIMS_INLINE void {name}(const Loop& loop) const {{",
                *body,
                "    }",
            ]
        text = "\n".join(["{", *lines, "}"])
        return codegen.Piece(text, prims.Struct([value for _, value in self._members.values()]), tuple(self._headers))

    def _missing(self, values: Iterable[int]) -> list[int]:
        op, values = self._op, list(values)
        computed = op.needed(values, self._done | self._loads.keys())
        read = {*values, *[operand for value in computed for operand in op.numbered[value].operands]}
        return sorted((read | set(computed)) - self._done)

    def _open(self, call: str, values: Sequence[int]) -> set[int]:
        """Starts a body for a part of the row, and computes `values` in it. What a whole row shares comes before."""
        self.compute([value for value in self._missing(values) if value not in self._op.varying])
        outside = set(self._done)
        self._add(call + "[&](const auto& loop) {")
        self._indent += 1
        self.compute(values)
        return outside

    def _close(self, outside: set[int]) -> None:
        self._indent, self._done = self._indent - 1, outside
        self._add("});")

    def _element(self, value: int) -> str:
        """Element i of a step's value, in the type that holds it."""
        op, step = self._op, self._op.numbered[value]
        dtype, math = codegen.type_name(step.dtype), codegen.WIDE_INT if step.math == dtypes.s64 else step.math
        if step.op == "constant":
            held = _held(step.dtype)
            return (
                f"fused::rounded<{dtype}>({self._member(f'c{value}', held, codegen.scalar(step.constants[0], held))})"
            )
        if step.op == "count":
            return f"fused::held<{dtype}>({self._member('count', dtypes.s64, codegen.longs([op.sum_length]))})"

        if step.op in ("cast", "copy"):
            text = f"v{step.operands[0]}[i]"
        else:
            arguments = [f"convert<{codegen.type_name(math)}>(v{operand}[i])" for operand in step.operands]
            for index, constant in enumerate(step.constants):
                if step.op.startswith("relu") and constant == 0 and step.math == dtypes.f32:
                    arguments.append("0.0f")  # as a launch argument, a leak would double the instructions
                else:
                    arguments.append(self._member(f"c{value}_{index}", math, codegen.scalar(constant, math)))
            text = f"{self._function(value, step)}({', '.join(arguments)})"
        is_rounded = value in op.rounded and not self._store_rounds(value, step)
        is_shared = value in op.exact or len(self._users[value]) + (value in op.results) > 1
        if is_shared and self._may_contract(value, step) and not (is_rounded and step.dtype.bits < 32):
            text = f"fused::uncontracted({text})"
        return f"fused::{'rounded' if is_rounded else 'held'}<{dtype}>({text})"

    def _function(self, value: int, step: Step) -> str:
        if step.op in _OWN_FUNCTIONS:
            return f"fused::{step.op}"
        if step.op in COARSE and step.math == dtypes.f32 and value not in self._precise:
            return f"eltwise_coarse::{step.op}"
        if step.op.endswith(BACKWARD):
            return f"eltwise_backward::{step.op.removesuffix(BACKWARD)}"
        if step.op == "exp" and value not in self._precise:
            return "fused::fast_exp"
        if step.op == "div" and step.math == dtypes.f32 and value not in self._precise:
            is_rounded_next = all(user.op == "cast" and user.dtype.bits == 16 for user in self._users[value])
            if is_rounded_next:
                return "fused::coarse_div"
        return f"{'eltwise' if step.constants else 'binary'}::{step.op}"

    def _may_contract(self, value: int, step: Step) -> bool:
        if step.op in ("cast", "copy") and step.operands[0] not in self._op.numbered:
            return False
        is_float = step.dtype.is_float and step.math.is_float
        return is_float and step.op not in _ENDS_IN_NO_PRODUCT and self._function(value, step) != "fused::fast_exp"

    def _store_rounds(self, value: int, step: Step) -> bool:
        """Whether only stores read it, which convert it to its own type anyway, and in pairs."""
        op = self._op
        types = {dst.dtype for result, dst in zip(op.results, op.dsts, strict=True) if result == value}
        return not self._users[value] and types == {step.dtype} and step.math == _held(step.dtype) == op.real_dtype()

    def _tensor(self, piece: codegen.Piece) -> str:
        """Adds the member, unless an earlier part of the row has loaded it."""
        for name, (_, value) in self._members.items():
            if value is piece.value:
                return name
        name = f"tensor{len(self._members)}"
        self._headers |= dict.fromkeys(piece.headers)
        type = f"struct {name.title()} {piece.type}" if piece.type.startswith("{") else piece.type
        return self._member(name, codegen.Type(type), piece.value)

    def _member(self, name: str, type: prims.DType | codegen.Type, value: Value) -> str:
        self._members[name] = codegen.type_name(type), value
        return name

    def _add(self, line: str) -> None:
        self._lines.append("    " * self._indent + line)


def _held(dtype: prims.DType) -> prims.DType:
    """`fused::Held`."""
    return dtype if dtype == dtypes.s64 else dtypes.f64 if dtype in (dtypes.f64, dtypes.s32) else dtypes.f32


def _bool(value: bool) -> str:
    return str(value).lower()
