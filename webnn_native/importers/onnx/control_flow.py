"""If, Loop and Scan on data. Each body is translated like a model of its own, so its work is compiled too."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from ...ir import dims
from ...ir.dims import Dim
from ...ir.graph import Origin
from ..plan import Body, Branch, Loop, names_of
from .host_nodes import Inferred
from .node import Invalid, OnnxNode, Unsupported
from .partition import Inside, Recorded, partition
from .recorder import Mark, Recorder
from .tensors import Tensor, type_proto

# Translates a subgraph for these inputs. It gives None if a result waits for values, or follows from an obstacle.
Translate = Callable[[onnx.GraphProto, Sequence[Tensor]], list[Tensor] | None]


class _Translated(NamedTuple):
    body: Body
    results: list[Inferred]  # As they are seen from outside.
    steps: list[Recorded]
    origins: list[Origin]


class ControlFlow:
    """Adds one node."""

    def __init__(self, n: OnnxNode, recorder: Recorder, translate: Translate) -> None:
        self._n, self._recorder, self._translate = n, recorder, translate
        self._origin = Origin(n.op, n.b.label)

    def add(self) -> list[Tensor]:
        """The node's results, or none if they are not known yet."""
        return {"If": self._branch, "Loop": self._loop, "Scan": self._scan}[self._n.op]()

    def _branch(self) -> list[Tensor]:
        n, recorder = self._n, self._recorder
        condition, sides = recorder.hold(n.tensor(0)), []
        for name in ("then_branch", "else_branch"):
            mark = recorder.mark()
            sides.append(self._finish(mark, [], [], self._translate(n.attribute(name), [])))
        yes, no = sides
        if yes is None or no is None:
            return []
        if not len(yes.results) == len(no.results) == len(n.outputs):
            raise Invalid(f"its branches have {len(yes.results)} and {len(no.results)} outputs, for {len(n.outputs)}")
        found = [_either(a, b) for a, b in zip(yes.results, no.results)]
        why = "with a condition that depends on data"
        return self._add(lambda outputs: Branch(condition, (yes.body, no.body), outputs), found, [yes, no], why)

    def _loop(self) -> list[Tensor]:
        n, recorder, graph = self._n, self._recorder, self._n.attribute("body")
        count, condition = (recorder.hold(n.tensor(index)) if n.has(index) else None for index in range(2))
        carried = [n.tensor(index) for index in range(2, len(n.inputs))]
        if len(graph.input) != 2 + len(carried) or not 1 + len(carried) <= len(graph.output) == 1 + len(n.outputs):
            raise Invalid(f"its body has {len(graph.input)} inputs and {len(graph.output)} outputs")
        # ONNX Runtime makes these two scalars or vectors, as the body declares them.
        number_shape, flag_shape = ((1,) * bool(info.type.tensor_type.shape.dim) for info in graph.input[:2])
        going = Tensor.known(np.ones(flag_shape, bool), "bool")

        def iterate(number: Tensor, *values: Tensor) -> list[Tensor] | None:
            return self._translate(graph, [number, going, *values])

        initial = [recorder.hold(tensor) for tensor in carried]
        if (settled := self._settle(iterate, number_shape, carried, [])) is None:
            return []
        translated, found = settled
        stacked = translated.results[1 + len(carried) :]
        found += [_stacked(result, 0, None) for result in stacked]
        axes = [(0, False)] * len(stacked)
        return self._add(
            lambda outputs: Loop(count, condition, initial, [], axes, translated.body, outputs), found, [translated], ""
        )

    def _scan(self) -> list[Tensor]:
        n, recorder, graph = self._n, self._recorder, self._n.attribute("body")
        if n.opset < 9:
            raise Unsupported("of opset 8")
        tensors, count = [n.tensor(index) for index in range(len(n.inputs))], n.attribute("num_scan_inputs")
        carried, read = tensors[: len(tensors) - count], tensors[len(tensors) - count :]
        if not 0 < count <= len(tensors) == len(graph.input) or not len(carried) <= len(graph.output) == len(n.outputs):
            raise Invalid(f"its body has {len(graph.input)} inputs and {len(graph.output)} outputs")
        if any(tensor.is_opaque for tensor in read):
            raise Unsupported("on a tensor of unknown rank")

        def options(side: str, length: int) -> list[tuple[int, bool]]:
            axes, backward = (n.attribute(f"scan_{side}_{name}", [0] * length) for name in ("axes", "directions"))
            if not len(axes) == len(backward) == length:
                raise Invalid(f"it has {length} scan {side}s, for the axes {axes} and the directions {backward}")
            return list(zip(axes, map(bool, backward)))

        def iterate(_: Tensor, *values: Tensor) -> list[Tensor] | None:
            results = self._translate(graph, values)
            return results and [Tensor.known(np.array(True), "bool"), *results]

        scanned, slices = [], []
        for tensor, (given, backward) in zip(read, options("input", count)):
            (axis,) = n.axes([given], len(tensor.shape))
            scanned.append((recorder.hold(tensor), axis, backward))
            slices.append(Inferred(type_proto(tensor), tensor.shape[:axis] + tensor.shape[axis + 1 :]))
        initial = [recorder.hold(tensor) for tensor in carried]
        if (settled := self._settle(iterate, (), carried, slices)) is None:
            return []
        translated, found = settled
        stacked, length = translated.results[1 + len(carried) :], read[0].shape[scanned[0][1]]
        axes = options("output", len(stacked))
        for result, (axis, _) in zip(stacked, axes):
            found.append(_stacked(result, (result.shape and n.axes([axis], len(result.shape) + 1)[0]) or 0, length))
        return self._add(
            lambda outputs: Loop(None, None, initial, scanned, axes, translated.body, outputs), found, [translated], ""
        )

    def _settle(
        self,
        iterate: Callable[..., list[Tensor] | None],
        number_shape: tuple[int, ...],
        initial: Sequence[Tensor],
        slices: Sequence[Inferred],
    ) -> tuple[_Translated, list[Inferred]] | None:
        """Translate a loop's body for the initial shapes, and again with a name for each size that it changes."""
        recorder, start = self._recorder, self._recorder.mark()
        number = Inferred(helper.make_tensor_type_proto(onnx.TensorProto.INT64, None), number_shape)
        carried = [_seen(tensor, set()) for tensor in initial]
        while True:
            described = enumerate([number, *carried, *slices])
            parameters = [recorder.new_tensor(f"{self._origin.label}/{index}", found) for index, found in described]
            defines = recorder.names_since(start)
            if (translated := self._finish(start, parameters, defines, iterate(*parameters))) is None:
                return None
            widened = [_either(before, after) for before, after in zip(carried, translated.results[1:])]
            if [found.shape for found in widened] == [found.shape for found in carried]:
                return translated, widened
            carried = widened
            recorder.undo(start)

    def _finish(
        self, mark: Mark, parameters: Sequence[Tensor], defines: Sequence[str], results: Sequence[Tensor] | None
    ) -> _Translated | None:
        recorder = self._recorder
        values = [recorder.hold(tensor) for tensor in results or ()]
        own, section = set(recorder.names_since(mark)), recorder.take(mark)
        if results is None:
            return None
        return _Translated(
            partition(recorder.b, section, [recorder.hold(tensor) for tensor in parameters], defines, values),
            [_seen(tensor, own) for tensor in results],
            [item for item in section.live(values) if isinstance(item, Recorded)],
            section.origins(),
        )

    def _add(
        self, make: Callable[..., Branch | Loop], found: Sequence[Inferred], bodies: Sequence[_Translated], why: str
    ) -> list[Tensor]:
        recorder, mark = self._recorder, self._recorder.mark()
        results = recorder.results(self._n.op, self._n.outputs, found)
        outputs = [recorder.hold(tensor) for tensor in results]
        steps = [step for body in bodies for step in body.steps]
        origins = [origin for body in bodies for origin in body.origins]
        step, defines = make(outputs), recorder.names_since(mark)
        if isinstance(step, Loop):
            step = step._replace(sizes=sorted(names_of(outputs).difference(defines)))
        recorder.add(step, outputs, defines, self._origin, why, Inside(steps, origins))
        return results


def _seen(tensor: Tensor, own: set[str]) -> Inferred:
    """The tensor's shape as it is known outside a body, whose `own` names mean nothing there."""
    shape = tuple(None if dims.names_in(size) & own else size for size in tensor.shape)
    return Inferred(type_proto(tensor, with_shape=tensor.is_opaque), None if tensor.is_opaque else shape)


def _either(a: Inferred, b: Inferred) -> Inferred:
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        # A sequence that starts empty learns of its elements from the body. An optional may come back as its element.
        return Inferred(b.type if a.type.WhichOneof("value") == b.type.WhichOneof("value") else a.type, None)
    return a._replace(shape=tuple(left if left == right else None for left, right in zip(a.shape, b.shape)))


def _stacked(result: Inferred, axis: int, length: Dim | None) -> Inferred:
    shape = result.shape
    return result if shape is None else result._replace(shape=(*shape[:axis], length, *shape[axis:]))
