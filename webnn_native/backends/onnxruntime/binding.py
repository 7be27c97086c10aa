"""Running a session on memory that the caller has."""

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...errors import OperationError

HOST = ("cpu", 0)  # A kind of device and its number, as the runtime names them.


class Binding:
    """An `IOBinding` that binds a name again only when its memory changes. A decoder has over a hundred that do not.

    It is for one thread at a time, and does not keep arrays alive.
    """

    def __init__(self, session: Any, output_names: Mapping[str, str], place: tuple[str, int]) -> None:
        self._session, self._output_names, self._place = session, output_names, place
        self._binding = session.io_binding()
        self._bound: dict[str, weakref.ref[Any]] = {}

    def run(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any], options: Any = None) -> dict[str, Any]:
        """Takes arrays or `OrtValue`s. Gives a new `OrtValue` at `place` for each output that is left out."""
        binding, bound = self._binding, self._bound
        try:
            for name, given in inputs.items():
                if name not in bound or bound[name]() is not given:
                    self._bind(name, given, binding.bind_input, binding.bind_ortvalue_input)
            for output, name in self._output_names.items():
                if (given := outputs.get(output)) is None:
                    bound.pop(name, None)
                    binding.bind_output(name, *self._place)
                elif name not in bound or bound[name]() is not given:
                    self._bind(name, given, binding.bind_output, binding.bind_ortvalue_output)
            # Its wrapper would refuse to capture with sizes on the host, which is where the kernels read them.
            self._session._sess.run_with_iobinding(binding._iobinding, options)
            if len(outputs) == len(self._output_names):
                return {}
            return {name: made for name, made in zip(self._output_names, binding.get_outputs()) if name not in outputs}
        except Exception as error:  # Its exceptions have no common base.
            raise run_failure(error) from error

    def run_again(self, options: Any) -> None:
        """On the memory of the last run."""
        try:
            self._session._sess.run_with_iobinding(self._binding._iobinding, options)
        except Exception as error:
            raise run_failure(error) from error

    def _bind(self, name: str, given: Any, bind_address: Any, bind_value: Any) -> None:
        if isinstance(given, np.ndarray):
            bind_address(name, *HOST, given.dtype.type, given.shape, given.ctypes.data)
        else:
            bind_value(name, given)
        self._bound[name] = weakref.ref(given)


def run_failure(error: Exception) -> OperationError:
    return OperationError(f"ONNX Runtime failed: {error}")
