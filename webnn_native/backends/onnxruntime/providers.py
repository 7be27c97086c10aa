"""Finding an execution provider, and compiling for it."""

import functools
import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import NotSupportedError, OperationError, WebNNError
from ...formats.options import FileOptions
from ...ir.graph import Graph
from ...ops.ir_builder import IRBuilder
from ...passes.target import Target
from ...runtime.executable import DeviceLost, Executable
from ..access import Access
from ..base import Settings, probe_graph
from ..gpu import has_nvidia_driver, why_no_gpu
from . import optimizers, vendors, windows_ml
from .memory import ProviderMemory
from .plug_ins import plug_in, plug_in_package, plugged_devices
from .session import Prepared, Session, import_runtime, is_old_release, prepare
from .vendors import CPU, CUDA, CUDA_PACKAGE, DIRECTML, QNN, WEBGPU, full_name, traits_of

OPTION_NAMES = ("provider", "provider_library", "provider_options")

_MICROSOFT = "com.microsoft"
_accesses: dict[str, Access] = {}


class Provider:
    """One provider on one device. `record` is the runtime's own of that device, if the provider is a plug-in."""

    def __init__(self, name: str, options: Mapping[str, str], record: Any = None) -> None:
        self.name, self.traits = name, traits_of(name)
        # Older releases cannot let a captured graph go. The option itself is never passed on as the user gave it,
        # since a session that captures every run would answer each with the first one's data.
        switch, self._record = self.traits.capture_option, record
        self._captures = switch is not None and options.get(switch) != "0" and not is_old_release()
        self._is_told_to_capture = switch in options
        self.options = {key: value for key, value in options.items() if key != switch}
        start = functools.partial(_start, name, self.options, record)
        self._access = _accesses.setdefault(name, Access(name, self.traits.one_at_a_time))
        self._memory = None
        if kind := self.traits.memory:
            # Only CUDA's allocators are numbered as the devices are.
            number = (record.ep_options if record else {}) | dict(options) if kind == "cuda" else {}
            self._memory = ProviderMemory((kind, int(number.get("device_id", 0))), start, self._access)

    def compile(self, graph: Graph, settings: Settings) -> Executable:
        from ...formats.onnx.transformer import in_place_outputs
        from .capturable import CapturingIfAble, can_be_captured, for_capture, is_only_thread
        from .fed_sizes import FedSizes, with_counts_as_inputs
        from .gpu_attention import LOWERINGS
        from .provider_session import ProviderSession
        from .scattered_attention import with_float32_attention_in_parts

        counted = with_counts_as_inputs(with_float32_attention_in_parts(graph) if self.name == CUDA else graph)
        may_record = is_only_thread if self.name == CUDA and not self._is_told_to_capture else lambda: True
        form = FileOptions(feeds_sizes=True, lowerings=LOWERINGS.get(self.name, {}))

        def compiled(capture_options: Mapping[str, str]) -> Executable:
            prepared = prepare(counted.graph, settings, form)
            if self.name == DIRECTML:
                prepared = _for_directml(prepared)
            elif self.name == WEBGPU:
                disabled = [*prepared.disabled_optimizers, *optimizers.LAYER_NORM_FUSIONS]
                prepared = prepared._replace(disabled_optimizers=disabled)
            if capture_options:
                prepared = for_capture(prepared, self.name, in_place_outputs(graph))
            start = functools.partial(_start, self.name, {**self.options, **capture_options}, self._record, prepared)
            sizes = FedSizes(graph, prepared.size_inputs, counted.nodes)
            return ProviderSession(
                graph, start, self._access, self._memory, sizes, may_record if capture_options else None
            )

        if self._captures and can_be_captured(graph, self.name):
            try:
                return CapturingIfAble(compiled({str(self.traits.capture_option): "1"}), lambda: compiled({}))
            except DeviceLost:
                raise
            except OperationError:  # It refuses a graph in which a kernel reads on the host what another has computed.
                pass
        return compiled({})

    def with_cached_attention(self, target: Target) -> Target:
        from .gpu_attention import LOWERINGS, with_cached_attention

        is_known = self.name == DIRECTML or (self.name in LOWERINGS and not is_old_release())
        return with_cached_attention(target, self.name) if is_known else target

    def why_it_fails(self, settings: Settings) -> str | None:
        """The runtime goes on without a provider that fails to start, so only a trial tells."""
        try:
            self.compile(probe_graph(), settings)
            if vendors.must_avoid_tf32(self.name, self.options, settings) and self._rounds_factors(settings):
                return (
                    f"{self.name} computes float32 products in TF32 here; start Python with "
                    f'{vendors.TF32_SWITCH}=0 in the environment, or allow that with precision="float16"'
                )
        except WebNNError as error:
            if self.traits.memory == "cuda" and not has_nvidia_driver():
                return f"{self.name} did not start, because NVIDIA's driver is not installed"
            if self.traits.memory == "cuda" and (complaints := vendors.load_cuda_libraries()):
                return f"{self.name} did not start ({complaints}); to get its libraries: pip install {CUDA_PACKAGE}"
            cause = "it took not even a relu" if isinstance(error, NotSupportedError) else error
            return f"{self.name} did not start: {cause}"
        return None

    def _rounds_factors(self, settings: Settings) -> bool:
        """NVIDIA's libraries read the switch for TF32 only once, perhaps before it was set."""
        size = 256  # Large enough for the tensor cores to be chosen.
        b, x = IRBuilder(), np.full((size, size), 1 + 2**-12, np.float32)
        product = b.finish({"y": b.input("x", x.shape) @ b.constant(np.ones_like(x))})
        return bool((self.compile(product, settings).run({"x": x})["y"] != size * x).any())


def _start(name: str, options: Mapping[str, str], record: Any, prepared: Prepared) -> Session:
    # Left to itself, the runtime puts on the CPU whatever the provider lacks, or everything if that fails to start.
    prepared.options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    if name == DIRECTML:
        prepared.options.enable_mem_pattern = False
        prepared.options.execution_mode = import_runtime().ExecutionMode.ORT_SEQUENTIAL
    if record is None:
        return Session(prepared, [(name, dict(options))])
    prepared.options.add_provider_for_devices([record], dict(options))
    return Session(prepared, None)


def _for_directml(prepared: Prepared) -> Prepared:
    import onnx

    assert isinstance(prepared.model, bytes)
    model = onnx.ModelProto.FromString(prepared.model)  # It is small: the weights are outside it.
    for node in model.graph.node:
        if node.op_type == "Gelu":  # Its kernel is registered only under the name that it had before opset 20.
            node.domain = _MICROSOFT
    if all(opset.domain != _MICROSOFT for opset in model.opset_import):
        model.opset_import.add(domain=_MICROSOFT, version=1)
    disabled = [*prepared.disabled_optimizers, *optimizers.harmful_on_directml(model.graph.node)]
    return prepared._replace(model=model.SerializeToString(), disabled_optimizers=disabled)


def find_provider(device: str, settings: Settings) -> Provider:
    """The one that `backend_options` names, or else the usual one. Raises `NotSupportedError` if it is not there."""
    name, library, options = _checked(settings.options)
    if name or library:
        return _named(name and full_name(name), library, options, device, settings)
    if device == "cpu":
        if options:
            raise NotSupportedError("the CPU provider takes no provider_options")
        return Provider(CPU, {})
    if device == "gpu" and options:
        return _named(WEBGPU, None, options, device, settings)
    against = {}
    if device == "gpu" and has_nvidia_driver():
        if not (reason := why_not_cuda()):
            return _named(CUDA, None, {}, device, settings)
        against["CUDA"] = reason
    try:
        return _managed_by_windows(device, options, settings)
    except NotSupportedError as error:
        if windows_ml.catalog().has_package or sys.platform == "win32":
            against["Windows ML"] = str(error)
    others = "".join(f". For {name}, {reason}" for name, reason in against.items())
    if device == "npu":
        raise NotSupportedError(
            'an NPU needs its vendor\'s provider: name it in backend_options, as "provider". '
            f'Qualcomm\'s is "QNN", from: {traits_of(QNN).install}{others}'
        )
    try:
        return _named(WEBGPU, None, {}, device, settings)
    except NotSupportedError as error:
        raise NotSupportedError(f"for WebGPU, {error}{others}" if others else str(error)) from error


def _managed_by_windows(device: str, options: Mapping[Any, Any], settings: Settings) -> Provider:
    """The first that has the device and passes its trial."""
    catalog, reasons = windows_ml.catalog(), []
    for found in catalog.providers:
        if found.problem or not found.is_certified or device not in found.devices:
            reasons.append(str(found))
            continue
        choosing = {"backend_type": "gpu"} if (found.name, device) == (QNN, "gpu") else {}
        try:
            provider = _named(found.name, found.library, {**choosing, **options}, device, settings)
            if not (reason := provider.why_it_fails(settings)):
                return provider
        except NotSupportedError as error:
            reason = str(error)
        reasons.append(reason)
    raise NotSupportedError(catalog.problem or "; ".join(reasons))


@functools.cache
def why_not_cuda() -> str | None:
    try:
        return _named(CUDA, None, {}, "gpu", Settings()).why_it_fails(Settings())
    except (ImportError, NotSupportedError) as error:
        return str(error)


def _named(
    name: str | None, library: Path | None, given: Mapping[Any, Any], device: str, settings: Settings
) -> Provider:
    chosen, records = _offered(name, library)
    options = vendors.as_texts(chosen, given)
    # Where a container hides the PCI bus, WebGPU's record names the CPU, and the provider finds the GPU all the same.
    devices = {"gpu" if chosen == WEBGPU else found.device.type.name.lower(): found for found in reversed(records)}
    meant = vendors.device_in_options(chosen, options)
    if meant and (meant in devices or not devices):
        devices = {meant: devices.get(meant)}
    devices = devices or {traits_of(chosen).device or device: None}
    if device not in devices:
        hint = '; for the GPU, add the provider option backend_type="gpu"' if (chosen, device) == (QNN, "gpu") else ""
        raise NotSupportedError(f"{chosen} runs on the {' and '.join(map(str.upper, devices))} here{hint}")
    if chosen == WEBGPU and (reason := why_no_gpu()):
        raise NotSupportedError(reason)
    if vendors.must_avoid_tf32(chosen, options, settings):
        vendors.switch_tf32_off()
    record = devices[device]
    return Provider(chosen, vendors.completed_options(chosen, device, settings, options, record is not None), record)


def _offered(name: str | None, library: Path | None) -> tuple[str, list[Any]]:
    """The provider's own name, and its records of devices. A built-in provider has none."""
    traits = traits_of(name or "")
    if traits.memory == "cuda":
        vendors.load_cuda_libraries()
    managed = windows_ml.catalog().providers if library is None and name not in (WEBGPU, CUDA, CPU) else ()
    offered = plugged_devices() if library is None else plug_in(library, name)
    names = [full_name(found.ep_name) for found in offered]
    if library is None:
        names += map(full_name, import_runtime().get_available_providers())
    unusable = next((found for found in managed if found.name == name and name not in names), None)
    if unusable and not (traits.package and importlib.util.find_spec(traits.package)):
        raise NotSupportedError(f"in Windows ML, {unusable}")
    if library is None and name and name not in names and traits.package:
        if name == WEBGPU and (reason := why_no_gpu()):
            raise NotSupportedError(reason)
        offered = plug_in_package(name)
        names += [full_name(found.ep_name) for found in offered]
    chosen = next((known for known in names if name is None or known.lower() == name.lower()), None)
    if chosen is None:
        remedy = f"get it with: {traits.install}" if traits.install else "install a build that has it"
        where = library or f'this ONNX Runtime; {remedy}, or name its "provider_library"'
        short = str(name).removesuffix(vendors.SUFFIX)
        there = ", ".join(dict.fromkeys(names)) or "none"
        raise NotSupportedError(f"the provider {short} is not in {where} (there are: {there})")
    return chosen, [found for found in offered if full_name(found.ep_name) == chosen]


def _checked(given: Mapping[str, Any]) -> tuple[str | None, Path | None, Mapping[Any, Any]]:
    name, library, options = (given.get(key) for key in OPTION_NAMES)
    if not isinstance(name, str | None):
        raise TypeError(f"backend_options: provider must be a name, such as 'CUDA'; got {name!r}")
    if not isinstance(library, str | os.PathLike | None):
        raise TypeError(f"backend_options: provider_library must be a path; got {library!r}")
    if not isinstance(options, Mapping | None):
        raise TypeError(f"backend_options: provider_options must be a dict; got {options!r}")
    return name, None if library is None else Path(library).resolve(), options or {}
