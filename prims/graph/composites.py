"""A composite as the graph that it stands for, which is how its reference and its rule see it."""

from prims.graph.graph import Graph
from prims.graph.nodes import Node, Value
from prims.graph.views import Permute, Reshape
from prims.kinds.composite import Composite
from prims.memory import MemoryDesc


def graph_of(op: Composite) -> Graph:
    nodes, values, inputs = list[Node](), dict[str, Value](), dict[str, Value]()

    def linked(value: Value, desc: MemoryDesc) -> Value:
        """The same bytes, through their order in memory."""
        stored = Reshape(tuple([desc.dims[axis] for axis in desc.axis_order]))
        for view in (Permute(value.desc.axis_order), stored, Permute(desc.axis_order).inverse(stored.dims)):
            nodes.append(Node.of(view, src=value))
            value = nodes[-1].result
        return value

    for stage, names in zip(op.stages, op.names, strict=True):
        read, written = {}, {}
        for role, parameter in stage.parameters.items():
            if role in stage.links:
                read[role] = linked(values[names[role]], parameter.desc)
            elif parameter.accumulates or not parameter.is_output:
                read[role] = inputs[names[role]] = Value(parameter.desc)
            if parameter.is_output:
                written[role] = values[names[role]] = Value(parameter.desc)
        nodes.append(Node(stage.op, stage.attr, read, written))
    return Graph(inputs, nodes, {name: value for name, value in values.items() if name not in op.hidden}, op.tensors())
