"""A foreign node's plan: the call that its front end gave it."""

import prims
from prims.graph import Foreign


class ForeignCall(prims.Impl):
    name = "foreign:call"
    kind = "foreign"
    engines = ("gpu", "emulator", "cpu")
    attrs = ("deterministic",)
    catch_all = True

    def init(self, op: Foreign, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        return prims.Plan([op.call], name=op.name)
