"""Dropout as a mask and a choice. The mask needs only the seed, so it is drawn beside the network's critical path, and
the choice joins the kernel of a neighbour."""

import numpy

import prims
from prims.graph import Broadcast, Fusion, Node, Rewriter
from prims.kinds import dropout

from ..matching import JOINABLE, Nodes, is_wide_float, readers_of, unviewed


class Dropout(Fusion):
    name = "dropout"
    kinds = ("eltwise",)

    def rewrite(self, graph: Rewriter, node: Node) -> None:
        op, result = node.op, node.result
        assert isinstance(op, prims.Eltwise)
        if node.attr.dropout is not True or set(node.attr.demands) - {"dropout", "deterministic"} or not op.is_forward:
            return
        x, probability = node.inputs["src"], graph.number(node.inputs[dropout.PROBABILITY])
        neighbours = [graph.producer(unviewed(graph, x)), *readers_of(graph, result)]
        if not any(each and each.op.kind in JOINABLE and not each.attr.dropout for each in neighbours):
            return
        prims.require(probability is not None, "its probability is not a number")
        prims.require(is_wide_float(x.dtype) and is_wide_float(result.dtype), "it is not on floats of 16 bits or more")

        new, real = Nodes(), op.real_dtype()
        ones = new.add(Broadcast(x.dims), src=new.literal(numpy.ones((), numpy.float32)))
        drawn = prims.Eltwise(ones.desc, "linear", dst=result.desc.like(dtype="bool"))
        mask = new.add(drawn, node.attr, src=ones, **{name: node.inputs[name] for name in dropout.SCALARS})
        if (op.alg, op.alpha, op.beta) != ("linear", 1, 0):
            x = new.add(prims.Eltwise(x.desc, op.alg, op.alpha, op.beta, dst_dtype=real), src=x)
        # The gain comes last. Otherwise a product would take it, and store a wider result for the choice.
        zero = new.literal(numpy.zeros((), numpy.float32))
        choice = prims.Binary(x.desc, zero.desc, "select", src2=mask.desc, dst=x.desc.like(dtype=real))
        kept, gain = new.add(choice, src0=x, src1=zero, src2=mask), dropout.gain(probability or 0)
        new.add(prims.Eltwise(kept.desc, "linear", gain, -0.0, dst=result.desc.like()), src=kept, dst=result)
        graph.replace([node], new)
