"""Contexts: the choice of backend and device, and running graphs on it."""

import contextlib
import copy
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .autotune.candidates import Candidates, find_candidates
from .backends.base import DEVICES, PRECISIONS, Settings
from .compile.graph import CompiledGraph
from .file_changes import check_mappings
from .graph import MLGraph
from .ir import arrays, dims
from .ir.data_types import ALL, STORAGE, Array, DataTypeLike
from .ir.external_data import ExternalData
from .ir.graph import Value
from .ir.weights import Weight
from .ops.base import make_weight
from .ops.call import Call
from .owner import Owner
from .runtime.buffer import Buffer
from .runtime.executable import DeviceLost
from .signature import check_names
from .tensor import MLTensor, contents

MAX_THREADS = 1024


_Result = TypeVar("_Result")


def create_context(
    *,
    backend: str = "auto",
    device: Literal["cpu", "gpu", "npu"] | None = None,
    power_preference: Literal["default", "high-performance", "low-power"] = "default",
    accelerated: bool = True,
    precision: Literal["exact", "float16", "bfloat16", "int8", "int4"] | None = None,
    threads: int | None = None,
    fallback: bool = True,
    cache_dir: str | os.PathLike[str] | None = None,
    backend_options: Mapping[str, Any] | None = None,
    skip_padding: bool = False,
) -> "MLContext":
    """Choose where graphs will run.

    Args:
        backend: A name from `available_backends()`, `"auto"` for the best one that is installed, or `"fastest"` to
            time them all on each graph and keep the winner.
        device: The processor to run on. None leaves it to `accelerated` and `power_preference`.
        power_preference: `"low-power"` prefers an NPU to a GPU.
        accelerated: False keeps to the CPU, unless `device` says otherwise.
        precision: `"exact"` computes in the graph's own types. `"float16"` lets a backend compute float32 in float16,
            and makes the reference round every result to float16. None is `"float16"` on an NPU, else `"exact"`.
            `"bfloat16"`, `"int8"` and `"int4"` let it do matmuls and convolutions so, where that is no slower.
        threads: How many threads a run may use on the CPU. None leaves it to the runtime.
        fallback: Whether what the backend or device cannot run goes to a CPU backend, with a `FallbackWarning`.
            If not, it raises `NotSupportedError`.
        cache_dir: A folder in which backends may keep compiled graphs. Nothing lasting is written without one.
        backend_options: Options that only the chosen backend has.
        skip_padding: True says that nobody reads a model's outputs at the positions which its `attention_mask` hides.
            They become zeros and cost no time. A model for which a trial does not show that to be safe runs whole.
    """
    call = Call(None, "create_context", "")
    if not isinstance(backend, str):
        call.fail(f"backend must be a string; got {backend!r}")
    if not isinstance(backend_options, Mapping | None):
        call.fail(f"backend_options must be a dict; got {backend_options!r}")
    if not isinstance(cache_dir, str | os.PathLike | None):
        call.fail(f"cache_dir must be the path of a folder; got {cache_dir!r}")
    settings = Settings(
        precision=None if precision is None else call.check_choice("precision", precision, PRECISIONS),
        power_preference=call.check_choice(
            "power_preference", power_preference, ("default", "high-performance", "low-power")
        ),
        threads=None if threads is None else call.check_integer("threads", threads, 1, MAX_THREADS),
        cache_dir=None if cache_dir is None else Path(cache_dir).expanduser().absolute(),
        options=dict(backend_options or {}),
    )
    accelerators = ("npu", "gpu") if power_preference == "low-power" else ("gpu",)
    preferred = (*accelerators, "cpu") if call.flag("accelerated", accelerated) else ("cpu",)
    demanded = None if device is None else call.check_choice("device", device, DEVICES)
    candidates = find_candidates(backend, demanded, preferred, call.flag("fallback", fallback), settings)
    arguments = {
        "backend": backend,
        "device": demanded,
        "accelerated": accelerated,
        "fallback": fallback,
        "skip_padding": call.flag("skip_padding", skip_padding),
        **vars(settings),
    }
    arguments["backend_options"] = arguments.pop("options")
    return MLContext(candidates, arguments)


async def _in_a_thread(function: Callable[..., _Result], *arguments: Any) -> _Result:
    import asyncio  # Slow to import, and whoever awaits has done so already.

    return await asyncio.to_thread(function, *arguments)


class MLContext(Owner):
    """Runs graphs, and owns them and their tensors. `create_context` makes one. It may be used from any thread."""

    def __init__(self, candidates: Candidates, arguments: Mapping[str, Any] | None = None) -> None:
        if not isinstance(candidates, Candidates):
            raise TypeError("an MLContext comes from create_context()")
        super().__init__(candidates, arguments or {})

    @property
    def accelerated(self) -> bool:
        """Whether graphs go to a GPU or an NPU."""
        return self._candidates.first.device != "cpu"

    @property
    def lost(self) -> str | None:
        """Why the context can no longer be used, or None while it can."""
        return self._lost

    def compute(self, graph: MLGraph, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Run a graph on arrays, and return new arrays by output name.

        An input may be anything that NumPy or DLPack can read. It is converted to the graph's type, except that a
        float for an integer is a `TypeError`, and an integer that does not fit is an `OverflowError`.
        """
        check_mappings()
        try:
            results = self._check_graph(graph).run(inputs)
        except DeviceLost as error:
            self._lose(str(error))
            raise
        check_mappings()
        return results

    async def compute_async(self, graph: MLGraph, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """`compute`, on a worker thread."""
        return await _in_a_thread(self.compute, graph, inputs)

    def dispatch(self, graph: MLGraph, inputs: Mapping[str, MLTensor], outputs: Mapping[str, MLTensor]) -> None:
        """Run a graph on tensors, on its device. Each has the exact type and shape, and appears only once.

        It may return before the work ends; `read_tensor` waits for it.
        """
        compiled = self._check_graph(graph)
        source = compiled.source.graph
        feeds, results = self._bind(inputs, source.inputs, "input"), self._bind(outputs, source.outputs, "output")
        sizes = compiled.signature.sizes(feeds)
        for name, value in source.outputs.items():
            shape = [dims.evaluate(dim, sizes) for dim in value.shape]
            if shape != list(results[name].shape):
                raise TypeError(f"output {name!r} must have the shape {shape}; got {list(results[name].shape)}")
        tensors = {*inputs.values(), *outputs.values()}
        if len(tensors) < len(inputs) + len(outputs):
            raise TypeError("dispatch: a tensor may be only one of the inputs and outputs")
        with self._using(*tensors):
            compiled.dispatch(feeds, results)

    def create_tensor(
        self, shape: Sequence[int], data_type: DataTypeLike, *, readable: bool = False, writable: bool = False
    ) -> MLTensor:
        """A tensor of zeros, for `dispatch`. `read_tensor` needs it `readable`, and `write_tensor` `writable`."""
        self._check_alive()
        call = Call(None, "create_tensor", "")
        sizes = dims.numbers(call.check_shape(call.check_dims("shape", shape), "the tensor"))
        name = call.check_data_type(data_type, ALL)
        access = call.flag("readable", readable), call.flag("writable", writable)
        return self._adopt(MLTensor(self, Buffer(arrays.aligned_zeros(sizes, name)), name, *access))

    def create_constant_tensor(
        self, value: ArrayLike | ExternalData, data_type: DataTypeLike | None = None
    ) -> MLTensor:
        """Copy data once, for `MLGraphBuilder.constant` in any number of graphs. Types are chosen as they are there."""
        self._check_alive()
        weight = make_weight(Call(None, "create_constant_tensor", ""), value, data_type, copy=True)
        tensor = MLTensor(self, weight, weight.data_type, readable=False, writable=False)
        tensor._files = (value.path,) if isinstance(value, ExternalData) else ()
        return self._adopt(tensor)

    def write_tensor(self, tensor: MLTensor, value: ArrayLike | bytes | bytearray | memoryview) -> None:
        """Copy into a writable tensor from an array of its shape, from flat data, or from bytes of its size."""
        target = self._memory(tensor, "write_tensor: the tensor")
        if not tensor.writable:
            raise TypeError("write_tensor: the tensor was not created with writable=True")
        what = "write_tensor: the value"
        shape, size, dtype = tensor.shape, math.prod(tensor.shape), STORAGE[tensor.data_type]
        if isinstance(value, bytes | bytearray) or (isinstance(value, memoryview) and value.itemsize == 1):
            if len(raw := bytes(value)) != size * dtype.itemsize:
                raise TypeError(f"{what} must have {size * dtype.itemsize} bytes; got {len(raw)}")
            value = np.frombuffer(raw, dtype)
        given = arrays.as_array(value, what)
        if given.shape not in (shape, (size,)):
            raise TypeError(f"{what} must have the shape {list(shape)} or [{size}]; got {list(given.shape)}")
        converted = arrays.convert(given, tensor.data_type, what).reshape(shape)
        with self._using(tensor):
            target.write(converted)

    def read_tensor(self, tensor: MLTensor, out: Array | None = None) -> Array:
        """Copy a readable tensor to a new array, or into `out`, which has its type and is of its shape or flat."""
        source = self._memory(tensor, "read_tensor: the tensor")
        if not tensor.readable:
            raise TypeError("read_tensor: the tensor was not created with readable=True")
        shape, size, dtype = tensor.shape, math.prod(tensor.shape), STORAGE[tensor.data_type]
        if out is not None and not (isinstance(out, np.ndarray) and out.flags.writeable):
            raise TypeError(f"read_tensor: out must be a writable NumPy array; got {type(out).__name__}")
        if out is not None and (out.dtype.name != dtype.name or out.shape not in (shape, (size,))):
            raise TypeError(f"read_tensor: out must be {dtype} {list(shape)}; got {out.dtype} {list(out.shape)}")
        with self._using(tensor):
            return source.read(out)

    async def read_tensor_async(self, tensor: MLTensor, out: Array | None = None) -> Array:
        """`read_tensor`, on a worker thread."""
        return await _in_a_thread(self.read_tensor, tensor, out)

    def op_support_limits(self) -> dict[str, Any]:
        """The types and ranks that run without fallback, by operator and operand. More may run than is listed.

        For example, `limits["conv2d"]["input"]` is `{"data_types": [...], "rank_range": {"min": 4, "max": 4}}`.
        """
        self._check_alive()
        return copy.deepcopy(self._limits)

    def destroy(self) -> None:
        """Destroy the context with all its graphs and tensors. Using any of them then raises `InvalidStateError`."""
        self._lose("the context has been destroyed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()

    def __repr__(self) -> str:
        backend = self._candidates.first
        return f"<MLContext {backend.name} on the {backend.device.upper()}>"

    @functools.cached_property
    def _limits(self) -> dict[str, Any]:
        from .passes.legalize.limits import support_limits

        return support_limits(self._candidates.first.target)

    @contextlib.contextmanager
    def _using(self, *tensors: MLTensor) -> Iterator[None]:
        with self._lost_with_the_device(), contextlib.ExitStack() as held:
            for tensor in sorted(tensors, key=id):  # One order for all threads, so that none waits in a circle.
                held.enter_context(tensor._lock)
            yield

    def _check_graph(self, graph: MLGraph) -> CompiledGraph:
        self._check_alive()
        if not isinstance(graph, MLGraph):
            raise TypeError(f"expected an MLGraph, from MLGraphBuilder.build; got {type(graph).__name__}")
        if graph._context is not self:
            raise TypeError("the graph belongs to another context")
        return graph._live()

    def _memory(self, tensor: MLTensor, what: str) -> Buffer:
        self._check_alive()
        data = contents(tensor, self, what)
        if isinstance(data, Weight):
            raise TypeError(f"{what} is constant, so only MLGraphBuilder.constant takes it")
        return data

    def _bind(self, tensors: Mapping[str, MLTensor], declared: Mapping[str, Value], kind: str) -> dict[str, Buffer]:
        check_names(tensors, declared, kind)
        bound = {name: self._memory(tensor, f"{kind} {name!r}") for name, tensor in tensors.items()}
        for name, value in declared.items():
            if tensors[name].data_type != value.data_type:
                raise TypeError(f"{kind} {name!r} must be {value.data_type}; got {tensors[name].data_type}")
        return bound
