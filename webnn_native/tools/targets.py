"""A model or a graph, as the tools take either."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ..backends.registry import available_backends, tried_unasked
from ..context import MLContext
from ..graph import MLGraph
from ..ir.data_types import Array
from ..model import Model
from .inputs import made_up_inputs

Target: TypeAlias = Model | MLGraph
Run: TypeAlias = Callable[[], Mapping[str, Any]]


def feeds_for(target: Target, inputs: Mapping[str, ArrayLike] | None) -> dict[str, Array]:
    """The user's inputs, or made-up ones, checked and in the types that the target's graphs take."""
    if not isinstance(target, Model | MLGraph):
        raise TypeError(f"the target must be a Model or an MLGraph; got {type(target).__name__}")
    given = made_up_inputs(target.inputs) if inputs is None else inputs
    if isinstance(target, Model):
        return target._read_inputs(given)
    return {name: array.copy() for name, array in target._live().signature.read(given)[0].items()}


def again_on(target: Target, feeds: Mapping[str, Array], context: MLContext) -> tuple[Target, Run]:
    """The target on another context, and a call that runs it as its user would."""
    if isinstance(target, Model):
        model = Model(target._source, context)
        return model, functools.partial(model.run, feeds)
    graph = MLGraph(context, target._live().source)
    return graph, functools.partial(context.compute, graph, feeds)


def files_of(target: Target) -> Collection[Path]:
    """What the target was read from, which no report on it may replace."""
    return target._source.files if isinstance(target, Model) else target._live().source.files


def contenders(names: Sequence[str] | None, device: str | None) -> list[tuple[str, str | None]]:
    """Backends with their devices. None stands for all that are available."""
    if names is not None and device is not None:
        return [(name, device) for name in dict.fromkeys(names)]
    devices = {info.name: info.devices for info in (tried_unasked() if names is None else available_backends())}
    if names is not None:
        return [(name, each) for name in dict.fromkeys(names) for each in devices.get(name) or (None,)]
    return [(name, each) for name in devices for each in devices[name] if device in (None, each)] or [("auto", device)]


def as_arrays(values: Mapping[str, Any]) -> dict[str, Array]:
    """Sequences and maps, which models with host steps can have, become one array for each part."""
    found: dict[str, Array] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            keys = sorted(value)
            found |= {f"{name}.keys": np.array(keys), f"{name}.values": np.array([value[key] for key in keys])}
        elif isinstance(value, list) or value is None:
            found[f"len({name})"] = np.array(len(value or ()))
            found |= as_arrays({f"{name}[{index}]": item for index, item in enumerate(value or ())})
        else:
            found[name] = np.asarray(value)
    return found


def describe_feeds(feeds: Mapping[str, Array], made_up: bool) -> dict[str, Any]:
    """What a saved report says of its inputs."""
    described = {name: {"shape": a.shape, "data_type": a.dtype.name} for name, a in as_arrays(feeds).items()}
    return {"inputs": described, "inputs_made_up": made_up}
