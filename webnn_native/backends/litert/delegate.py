"""Runs on a vendor's external delegate, which takes the operators that it can, and leaves the rest to the CPU."""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import NotSupportedError, OperationError
from ...formats.tflite.subgraph import Subgraph
from ...runtime.executable import Executable
from .interpreter import Interpreted, open_interpreter, undelegated

# An operator ran where its arithmetic did, even if the CPU put its operands in order first.
_REARRANGING = ("PAD", "PADV2", "RESHAPE", "TRANSPOSE")


class Delegated(Interpreted):
    pass


def load_delegate(options: Mapping[str, Any]) -> Any:
    from ai_edge_litert import interpreter

    library = os.fspath(options["delegate"])
    try:
        ctypes.CDLL(library).tflite_plugin_create_delegate  # noqa: B018  LiteRT prints a traceback if this fails.
        return interpreter.load_delegate(library, options.get("delegate_options"))
    except (AttributeError, OSError, ValueError) as error:
        raise OperationError(f"cannot load the delegate {library}: {error}") from error


def on_delegate(path: Path, subgraph: Subgraph, threads: int, options: Mapping[str, Any]) -> Executable:
    interpreter = open_interpreter(path, threads, [load_delegate(options)])
    left = undelegated(interpreter)
    if len(left) == len(subgraph.operators):
        raise NotSupportedError(f"the delegate does not take {', '.join(sorted(set(left.values())))}")
    executable = Delegated(interpreter, threads, subgraph.inputs, subgraph.outputs)
    working = {operator.origin for operator in subgraph.operators if operator.code not in _REARRANGING}
    executable.left_to_the_cpu = {
        origin: f"the delegate does not take {code}"
        for index, code in sorted(left.items())
        if (origin := subgraph.operators[index].origin) and (code not in _REARRANGING or origin not in working)
    }
    return executable
