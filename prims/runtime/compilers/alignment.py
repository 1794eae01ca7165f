"""Adds alignment checks for vector accesses to LLVM IR, for the emulator.

A vector is a struct with a raised alignment, and copying one is what a GPU turns into a single wide access. No
sanitizer checks that: clang's leaves struct copies out, and the optimizer then splits them into scalars. So the checks
go into the unoptimized IR, where each access still states the alignment that the source promised. Those on local
variables fold away. Plain scalars need none, because the runtime knows their alignment from their size.
"""

import re

REVISION = 1  # part of the cache key: raise it with any change to what `add_checks` returns

_SCALAR_BYTES = {"i8": 1, "i16": 2, "i32": 4, "i64": 8, "float": 4, "double": 8, "ptr": 8}

_LOCAL = re.compile(r"  (%[\w.]+) = alloca ")
_ACCESS = re.compile(r"  (?:%[\w.]+ = load|store) (?:volatile )?([^ ,]+).*, ptr (%[\w.]+), align (\d+)")
_BLOCK_OPERAND = re.compile(r"ptr align (\d+) (%[\w.]+)")
_REFERENCE_ALIGNMENT = re.compile(r" align \d+(?= dereferenceable)")

_CHECK = """
declare void @prims_emulator_misaligned(ptr, i64) cold noreturn nounwind

define internal void @prims.check_alignment(ptr %pointer, i64 %alignment) alwaysinline nounwind {
  %address = ptrtoint ptr %pointer to i64
  %mask = sub i64 %alignment, 1
  %excess = and i64 %address, %mask
  %aligned = icmp eq i64 %excess, 0
  br i1 %aligned, label %pass, label %fail
fail:
  call void @prims_emulator_misaligned(ptr %pointer, i64 %alignment)
  unreachable
pass:
  ret void
}
"""


def add_checks(module: str) -> str:
    """`module`, with a check in front of every access that assumes more than a scalar's alignment."""
    lines: list[str] = []
    local_variables: set[str] = set()
    # The optimizer would take a reference's word for its alignment, and drop the checks behind it.
    for line in _REFERENCE_ALIGNMENT.sub("", module).split("\n"):
        if line.startswith("define "):
            local_variables.clear()
        elif local := _LOCAL.match(line):
            local_variables.add(local[1])
        elif " align " in line:
            lines += (
                f"  call void @prims.check_alignment(ptr {pointer}, i64 {alignment})"
                for alignment, pointer in _assumptions(line)
                if pointer not in local_variables and alignment != "1"
            )
        lines.append(line)
    return "\n".join(lines) + _CHECK


def _assumptions(instruction: str) -> list[tuple[str, str]]:
    """The alignments that an instruction assumes, each with its pointer."""
    if instruction.startswith("  call void @llvm.mem"):
        return _BLOCK_OPERAND.findall(instruction)
    access = _ACCESS.match(instruction)
    if access and int(access[3]) > _SCALAR_BYTES.get(access[1], 1):
        return [(access[3], access[2])]
    return []
