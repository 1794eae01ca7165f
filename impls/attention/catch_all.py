"""The catch-all attention."""

import math

import numpy

import prims
from prims import codegen
from prims.codegen import ABSENT, dropout_arguments, longs
from prims.kinds.sdpa import FACTORS
from prims.memory import dtypes

from ..common.catch_all import BLOCK, CatchAll, grid_size
from ..common.integers import ceil_div, power_of_two
from .arguments import ATTRS, Arguments

_COLUMNS_PER_LANE = 8
_GRADIENTS = {"diff_queries": "Query", "diff_keys": "Key", "diff_values": "Value", "diff_sinks": "Sink"}


class Sdpa(CatchAll):
    name = "generic:sdpa"
    kind = "sdpa"
    attrs = ATTRS

    def init(self, op: prims.Sdpa, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        arguments = Arguments(op, attr)
        views, (_, kv_heads, group, _, _, head_size, value_size) = arguments.views, op.sizes
        team = min(power_of_two(ceil_div(max(head_size, value_size, 1), _COLUMNS_PER_LANE)), target.lanes)

        types = {name.title(): arguments.input(name) for name in FACTORS}
        types["Mask"] = ABSENT if op.mask is None else arguments.problem.input("mask", 4)
        types["MaybeDropout"] = dropout_arguments() if attr.dropout else ABSENT
        members = [*[piece.value for piece in types.values()], arguments.per_head(), arguments.batch(dtypes.s64)]
        members += [longs([kv_heads * group, group, head_size, value_size, team])]
        attention = prims.Struct([*members, op.constant(op.scale), op.constant(op.softcap or 1)])

        scratch_bytes = 0
        if op.is_forward:
            workspace = ABSENT if op.workspace is None else codegen.tensor("workspace", views["workspace"])
            pieces = {
                "Rows": codegen.space(views["dst"]),
                "Epilogue": arguments.epilogue("dst"),
                "Workspace": workspace,
            }
            types |= pieces
            entries = [("sdpa", views["dst"], [piece.value for piece in pieces.values()])]
        else:
            saved = {name.title().replace("_", ""): arguments.input(name) for name in ("diff_dst", "dst", "workspace")}
            types, entries = types | saved, []
            cache_bytes = 3 * op.real_dtype().itemsize * math.prod(op.queries.dims[:-1])
            if attr.max_scratchpad is None or cache_bytes <= attr.max_scratchpad:
                scratch_bytes = cache_bytes
            cache = prims.Scratch() if scratch_bytes else numpy.int64(0)
            stats = prims.Struct([*[piece.value for piece in saved.values()], cache])
            for name in [name for name in _GRADIENTS if name in views]:
                rows, epilogue = codegen.space(views[name]), arguments.epilogue(name)
                types |= {f"{_GRADIENTS[name]}Rows": rows, f"{_GRADIENTS[name]}Epilogue": epilogue}
                entries.append((name, views[name], [stats, rows.value, epilogue.value]))

        constants = {"kColumns": _COLUMNS_PER_LANE, "kCoarseLse": op.COARSE_LSE, **arguments.constants(dtypes.s64)}
        source = codegen.source("attention/catch_all.cu", {"Real": op.real_dtype(), **constants, **types})
        defines = {"PRIMS_BACKWARD": not op.is_forward, "PRIMS_HAS_SINKS": op.sinks is not None}
        launches = []
        for entry, output, values in entries:
            spans = ceil_div(max([*output.padded_dims[3:], 1]), team * _COLUMNS_PER_LANE)
            if math.prod(output.dims[:3]):
                grid = grid_size(math.prod(output.padded_dims[:3]) * spans * team, target)
                launches.append(prims.Launch(source, entry, grid, BLOCK, [attention, *values], defines=defines))
        return prims.Plan(launches, arguments.descs, scratch_bytes)
