"""A graph's inputs and outputs as Core ML can take and give them."""

import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

from ...ir import dims
from ...ir.data_types import FLOATS
from ...ir.dims import Shape
from ...ir.graph import Graph, Value

MAX_RANK = 5

# Words of MIL's text form, into which the compiler turns a package.
_RESERVED = frozenset(
    {"any", "bool", "dict", "false", "func", "list", "program", "state", "string", "tensor", "true", "tuple"}
    | {"bf16", "fp16", "fp32", "fp64"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (4, 8, 16, 32, 64)}
)


class Feature(NamedTuple):
    name: str
    shape: Shape
    data_type: str


class Features(NamedTuple):
    """By the graph's own names. `placeholder` is an input that nothing reads, for a graph with no other."""

    inputs: dict[str, Feature]
    outputs: dict[str, Feature]
    placeholder: Feature | None
    prefix: str  # No feature's name starts with it, so inner names do.


def held_shape(value: Value) -> Shape:
    """A value of a rank that Core ML lacks, 0 or over 5, is held flat."""
    return value.shape if 1 <= value.rank <= MAX_RANK else (dims.product(value.shape),)


def held_type(data_type: str) -> str:
    return data_type if data_type in FLOATS else "int32"


def features_of(graph: Graph) -> Features:
    """Inputs and outputs share one namespace of identifiers. A name that is already one is kept."""
    reserved_for_owners = {name for name in (*graph.inputs, *graph.outputs) if _identifier(name) == name}
    taken: set[str] = set()
    numbers = itertools.count(1)

    def unique(name: str) -> str:
        found = stem = _identifier(name)
        while found in taken or (found != name and found in reserved_for_owners):
            found = f"{stem}_{next(numbers)}"
        taken.add(found)
        return found

    def described(values: Mapping[str, Value]) -> dict[str, Feature]:
        return {name: Feature(unique(name), held_shape(v), held_type(v.data_type)) for name, v in values.items()}

    inputs, outputs = described(graph.inputs), described(graph.outputs)
    placeholder = None if inputs else Feature(unique("placeholder"), (1,), "float32")
    prefix = "op_"
    while any(name.startswith(prefix) for name in taken):
        prefix = f"op{next(numbers)}_"
    return Features(inputs, outputs, placeholder, prefix)


def changes(declared: Graph, features: Features) -> dict[str, object]:
    """What a package's metadata records: each new name, and each type and shape as the graph had it."""
    found: dict[str, object] = {"placeholder_input": features.placeholder and features.placeholder.name}
    for side, values, held in (
        ("input", declared.inputs, features.inputs),
        ("output", declared.outputs, features.outputs),
    ):
        found[f"renamed_{side}s"] = {name: held[name].name for name in values if held[name].name != name}
        found[f"{side}_types"] = {
            name: v.data_type for name, v in values.items() if v.data_type != held[name].data_type
        }
        found[f"{side}_shapes"] = {
            name: [size if isinstance(size, int) else str(size) for size in v.shape]
            for name, v in values.items()
            if v.shape != held[name].shape
        }
    return {key: changed for key, changed in found.items() if changed}


def _identifier(name: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return plain if plain[:1].isalpha() and plain not in _RESERVED else f"var_{plain}"
