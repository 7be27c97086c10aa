"""Whether two backends gave the same answer, as far as their precisions let them."""

from collections.abc import Mapping

from ..ir.data_types import Array
from ..ir.graph import Graph
from .measuring import relative_error
from .program import Program

# As a share of the largest value. Rounding to integers goes either way on an edge, and later layers amplify that.
_ALLOWED = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.05, "int8": 0.2, "int4": 0.6}
_QUANTIZING = {"quantize_linear": "int8", "_dynamic_quantize": "int8", "_matmul_packed": "float16"}


def disagreement(
    graph: Graph, programs: tuple[Program, Program], results: Mapping[str, Array], expected: Mapping[str, Array]
) -> str | None:
    """What to say of the first program, if its `results` are too far from the second's."""
    types = {value.data_type for node in graph.nodes for value in node.outputs} & {"float16"}
    types |= {_QUANTIZING[node.op] for node in graph.nodes if node.op in _QUANTIZING}
    types |= {"int8" for node in graph.nodes if node.options.get("accuracy_level") == 4}
    for program in programs:
        floats = (node for node in graph.nodes if node.data_type.startswith("float") and node.origin in program.sites)
        types |= {str(program.sites[node.origin].data_type) for node in floats if node.op != "cast"}
    if types & {"bfloat16", "int8", "int4"} and any(array.dtype.kind == "f" for array in expected.values()):
        # A label or an index flips at a near tie, and the scores beside it tell more.
        expected = {name: array for name, array in expected.items() if array.dtype.kind == "f"}
    error = relative_error(results, expected)
    allowed = max(_ALLOWED[name] for name in {"float32", *types} & _ALLOWED.keys())
    return None if error <= allowed else f"gave another answer (off by {error:.2g} of the largest value)"
