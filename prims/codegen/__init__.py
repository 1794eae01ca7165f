"""The generated pieces of a kernel: tensor accessors, the epilogue, index spaces and named constants.

Kernel text lives in `.cu` files. An implementation describes the parameters, and `launch` puts their types above
the file:

    problem = codegen.Problem(op, attr)
    parameters = {"Src": problem.input("src"), "Epilogue": problem.epilogue(), "length": numpy.int64(n)}
    codegen.launch("reduce/scan.cu", "scan", grid, block, parameters, {"kTile": 128})
"""

from prims.codegen.accessor import ABSENT, Runs, divisor, holds_vectors, longs, single, space, tensor
from prims.codegen.dropout import dropout_arguments
from prims.codegen.epilogue import EpilogueWriter
from prims.codegen.pieces import WIDE_INT, Constant, Parameter, Piece, Type, launch, scalar, source, type_name
from prims.codegen.problem import Problem
from prims.codegen.quantizing import scale_rule
from prims.dispatch.plan import words

__all__ = [
    "ABSENT",
    "WIDE_INT",
    "Constant",
    "EpilogueWriter",
    "Parameter",
    "Piece",
    "Problem",
    "Runs",
    "Type",
    "divisor",
    "dropout_arguments",
    "holds_vectors",
    "launch",
    "longs",
    "scalar",
    "scale_rule",
    "single",
    "source",
    "space",
    "tensor",
    "type_name",
    "words",
]
