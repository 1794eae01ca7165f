import pytest

import prims


@pytest.fixture
def add_impl():
    """Registers an implementation for one test. By default it is a CPU eltwise that fills dst with `fills`."""
    added = []

    def add(name, init=None, *, fills=7, **fields):
        def fill(self, op, attr, target):
            return prims.Plan([prims.Call(lambda args, stream: args["dst"].to_numpy().fill(fills))])

        fields = {"name": name, "kind": "eltwise", "engines": ("cpu",), "init": init or fill} | fields
        added.append(prims.register(type("Added", (prims.Impl,), fields)))
        return added[-1]

    yield add
    for cls in added:
        prims.unregister(cls)
