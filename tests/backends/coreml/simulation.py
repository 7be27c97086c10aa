"""A Mac for the real runner to run on: only the native module of coremltools is replaced, by the evaluator.

It enforces what that module does, as its source (`coremlpython/` in coremltools) has it. On a Mac nothing is replaced.
"""

import atexit
import contextlib
import platform
import shutil
import sys
import tempfile
import types
import weakref
from pathlib import Path

import numpy as np
import platformdirs
import pytest

import webnn_native as webnn
from webnn_native.formats.mil.library import coremltools

from .evaluator import Package, numpy_type

ON_A_MAC = sys.platform == "darwin"

_ACCELERATORS = {"CPU_ONLY": "cpu", "CPU_AND_GPU": "gpu", "CPU_AND_NE": "npu", "ALL": "npu"}


class Mac:
    """What a test may look at or change."""

    def __init__(self, release="15.1", devices=("cpu", "gpu", "npu")):
        self.release, self.devices = release, devices
        self.version = tuple(map(int, release.split(".")))
        self.compilations = self.plans = self.state_copies = 0
        self.hints = None  # Those of the last load.
        self.compiled_names, self.loaded_paths = set(), []
        self.lingering = []  # The inputs of past predictions, which Core ML keeps for about a second.
        self.compute_units = []
        self.last = None  # The `Package` that was loaded last.
        self.on_prediction = lambda package: None
        self.tamper = lambda results: results
        self.fails_to = None  # "compile", "load" or "predict".

    def let_go_of_inputs(self):
        """As Core ML does on its own queue, without the GIL. Freeing an array there would crash the process."""
        watched = [*map(weakref.ref, self.lingering)]
        self.lingering.clear()
        assert all(reference() is not None for reference in watched), "Core ML was the last to hold an input"

    def step(self, name):
        if self.fails_to == name:
            raise RuntimeError(f"told to fail to {name}")


class DeviceProxy:
    pass


class PlanProxy:
    """The Neural Engine is given only float16. Constants have no device."""

    def __init__(self, path, accelerator):
        from coremltools.models import compute_plan as plan

        self._accelerator = accelerator
        names = coremltools().models.utils.load_spec(f"{path}/model.mlmodel").mlProgram.functions
        functions = {name: self._function(_open_compiled(path, name)) for name in names}
        self.model_structure = plan.MLModelStructure(None, plan.MLModelStructureProgram(functions), None)

    def _function(self, package):
        from coremltools.models import compute_plan as plan

        operations = [
            plan.MLModelStructureProgramOperation(
                {}, op.op_type, [plan.MLModelStructureProgramNamedValueType(v.name, None) for v in op.outputs], [], op
            )
            for op in package.function.operations
        ]
        return plan.MLModelStructureProgramFunction([], plan.MLModelStructureProgramBlock([], operations, []))

    def get_compute_device_usage_for_mlprogram_operation(self, operation):
        from coremltools.models.compute_plan import MLComputePlanDeviceUsage

        if operation.operator_name.startswith("const"):
            return None
        in_float16 = numpy_type(operation.__proxy__.outputs[0]) == np.float16
        device = _device("cpu" if self._accelerator == "npu" and not in_float16 else self._accelerator)
        return MLComputePlanDeviceUsage(device, [device])

    def get_estimated_cost_for_mlprogram_operation(self, operation):
        from coremltools.models.compute_plan import MLComputePlanCost

        return MLComputePlanCost(0.001 if operation.operator_name == "cast" else 0.01)


def _device(kind):
    from coremltools.models import compute_device

    name = {"cpu": "CPU", "gpu": "GPU", "npu": "NeuralEngine"}[kind]
    return getattr(compute_device, f"ML{name}ComputeDevice")(DeviceProxy())


def _open_compiled(path, function=None):
    if not path.endswith(".mlmodelc") or not Path(path).is_dir():
        raise RuntimeError(f"{path} is not a compiled model")
    return Package(coremltools().models.utils.load_spec(f"{path}/model.mlmodel"), f"{path}/weights", function or "main")


class StateProxy:
    """Nothing says what a new state holds, so here it is NaN."""

    def __init__(self, mac, path, shapes):
        self._mac, self.path = mac, path
        self.arrays = {name: np.full(shape, np.nan, np.float16) for name, shape in shapes.items()}

    def read_state(self, name):
        self._mac.state_copies += 1
        return _as_returned(self.arrays[name])

    def write_state(self, name, value):
        self._mac.state_copies += 1
        _check_feature(name, value)
        self.arrays[name] = value.astype(np.float16).reshape(self.arrays[name].shape)


def _model_proxy(mac):
    class ModelProxy:
        def __init__(self, path, compute_units, function_name, optimization_hints, asset):
            mac.step("load")
            self._path = Path(path)
            self._package = mac.last = _open_compiled(path, function_name)
            mac.hints = optimization_hints
            mac.compute_units.append(compute_units)
            mac.loaded_paths.append(path)
            if mac.version < (15,) and self._package.spec.specificationVersion > 8:
                raise RuntimeError("the model needs a later macOS")

        @staticmethod
        def compileModel(path):
            mac.step("compile")
            mac.compilations += 1
            if (name := Path(path).stem) in mac.compiled_names:
                raise RuntimeError(f"two compilations could meet in the temporary folder's {name}.mlmodelc")
            mac.compiled_names.add(name)
            compiled = tempfile.mkdtemp(suffix=".mlmodelc")
            model = coremltools().models.MLModel(path, skip_model_load=True)
            shutil.copytree(model.weights_dir, Path(compiled, "weights"))
            Path(compiled, "model.mlmodel").write_bytes(model.get_spec().SerializeToString())
            return compiled

        @staticmethod
        def get_all_compute_devices():
            return [_device(kind) for kind in mac.devices]

        @staticmethod
        def get_compute_plan(path, compute_units):
            from coremltools.models.compute_plan import MLComputePlan

            if mac.version < (14, 4):
                raise RuntimeError("MLComputePlan is only available on macOS >= 14.4")
            mac.plans += 1
            return MLComputePlan(PlanProxy(path, _ACCELERATORS[compute_units]))

        def predict(self, data, state):
            mac.step("predict")
            if not self._path.exists():
                raise RuntimeError("the compiled model, which holds the weights, is gone")
            for name in self._package.inputs:
                _check_feature(name, data.get(name))
            if self._package.states and (state is None or state.path != self._path):
                raise RuntimeError("the model needs a state of its own")
            mac.lingering[:] = [*mac.lingering[-99:], *data.values()]
            mac.on_prediction(self._package)
            results = self._package.evaluate(data, state and state.arrays)
            return mac.tamper({name: _as_returned(array) for name, array in results.items()})

        def newState(self):
            return StateProxy(mac, self._path, self._package.states)

    return ModelProxy


def _check_feature(name, array):
    if array is None:
        raise RuntimeError(f"Feature {name} is required but not specified")
    # The binding goes by kind and size alone, so it would misread the other byte order, and it asks for mutable data.
    convertible = isinstance(array, np.ndarray) and array.dtype in (np.int8, np.int32, np.float32, np.float64)
    if not convertible or array.ndim == 0 or not array.flags.writeable or min(array.strides) < 0:
        raise RuntimeError("value type not convertible")


def _as_returned(array):
    """A copy, with float32 for float16, and with the strides of Core ML's buffer, whose rows may be padded."""
    padded = np.empty((*array.shape[:-1], array.shape[-1] + 1), np.float32 if array.dtype.kind == "f" else np.int32)
    padded[..., :-1] = array
    return padded[..., :-1]


@contextlib.contextmanager
def simulated(mac):
    coremltools()
    from coremltools.models import _compiled_model, compute_device, compute_plan, model, utils

    proxy = _model_proxy(mac)
    native = types.ModuleType("coremltools.libcoremlpython")
    native._MLModelProxy = proxy
    replacements = [
        (platform, "mac_ver", lambda: (mac.release, ("", "", ""), "arm64")),
        *((module, "_macos_version", lambda: mac.version) for module in (utils, _compiled_model, model)),
        *((module, "_MLModelProxy", proxy) for module in (_compiled_model, compute_device, compute_plan)),
        *((compute_device, f"_ML{name}ComputeDeviceProxy", DeviceProxy) for name in ("CPU", "GPU", "NeuralEngine")),
        (compute_plan, "_MLComputePlanProxy", PlanProxy),
    ]
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as caches:
        patch.setattr(platformdirs, "user_cache_path", lambda *args, **options: Path(caches))
        for owner, name, replacement in replacements:
            patch.setattr(owner, name, replacement)
        patch.setitem(sys.modules, native.__name__, native)
        yield mac


_FOR_THE_PROCESS = contextlib.ExitStack()


def context(device="cpu"):
    """For a conformance runner: `--context tests.backends.coreml.simulation:context`. It lasts for the process."""
    if not ON_A_MAC:
        mac, alone = _FOR_THE_PROCESS.enter_context(simulated(Mac())), []
        mac.on_prediction = lambda package: alone.append(package.rests_on_apple_alone)
        atexit.register(lambda: print(f"{sum(alone)} of {len(alone)} predictions rest on Apple's definitions alone"))
    return webnn.create_context(backend="coreml", device=device, fallback=False)
