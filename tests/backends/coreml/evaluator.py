"""Evaluates a saved package without Core ML: coremltools loads it, and Apple's `value_inference` does the work."""

import re
import threading

import numpy as np

from webnn_native.formats.mil.library import coremltools
from webnn_native.formats.mil.package import _BUILDING

from .kernels import KERNELS


class Package:
    """Raises `RuntimeError` for a program that breaks one of Core ML's rules, on any of its devices."""

    @classmethod
    def open(cls, path):
        model = coremltools().models.MLModel(str(path), skip_model_load=True)
        return cls(model.get_spec(), model.weights_dir)

    def __init__(self, spec, weights_dir, function="main"):
        from coremltools.converters.mil.frontend.milproto.load import load

        self.spec = spec
        # Loading builds a program too, with the same global state.
        with _BUILDING, np.errstate(all="ignore"):
            program = load(self.spec, spec.specificationVersion, weights_dir)
        self.function = program.functions[function]
        functions = {found.name: found for found in spec.description.functions}
        self.description = functions[function] if functions else spec.description
        self.states = {
            feature.name: tuple(feature.type.stateType.arrayType.shape) for feature in self.description.state
        }
        self.inputs = {name: var for name, var in self.function.inputs.items() if name not in self.states}
        self.operations = [op for op in self.function.operations if op.op_type != "const"]
        self.metadata = dict(self.spec.description.metadata.userDefined)
        self._lock = threading.Lock()
        self._validate()

    @property
    def operators(self):
        return [op.op_type for op in self.operations]

    @property
    def rests_on_apple_alone(self):
        return KERNELS.keys().isdisjoint(self.operators)

    def evaluate(self, inputs, state=None):
        """From arrays by feature name to arrays by feature name, each of the type that the program declares.

        `state` has arrays by name too, and is updated.
        """
        arrays = {var: np.asarray(inputs[name], numpy_type(var)) for name, var in self.inputs.items()}
        self._check_shapes({var.name: array.shape for var, array in arrays.items()})
        arrays |= {op.outputs[0]: op.outputs[0].val for op in self.function.operations if _holds_large_integers(op)}
        arrays = {var: _through_float32(array) for var, array in arrays.items()}
        last_reader = {var: op for op in self.operations for var in op.get_flattened_inputs()}
        kept = set(self.function.outputs)
        with self._lock, np.errstate(all="ignore"):
            for op in self.operations:
                for var, result in zip(op.outputs, _on_state(op, arrays, state) or _evaluate(op, arrays), strict=True):
                    arrays[var] = np.asarray(_through_float32(np.asarray(result).astype(numpy_type(var), copy=False)))
                    _require(
                        _fits(arrays[var].shape, var.shape), f"{op.op_type} gave {arrays[var].shape}, not {var.shape}"
                    )
                for var in op.get_flattened_inputs():
                    if last_reader[var] is op and var not in kept:
                        arrays.pop(var, None)
        return {var.name: arrays[var] for var in self.function.outputs}

    def _check_shapes(self, shapes):
        """Inputs with lists of shapes must take theirs from the same place in those."""
        places = None
        for feature in self.description.input:
            shape, allowed = shapes[feature.name], allowed_shapes(feature)
            if isinstance(allowed, list):
                own = {place for place, listed in enumerate(allowed) if listed == shape}
                fits = places = own if places is None else places & own
            else:
                fits = len(shape) == len(allowed) and all(size in sizes for size, sizes in zip(shape, allowed))
            _require(fits, f"MultiArray shape {shape} of {feature.name} is not allowed by {allowed}")

    def _validate_shapes(self):
        self._check_shapes({feature.name: default_shape(feature) for feature in self.description.input})
        lists = [found for found in map(allowed_shapes, self.description.input) if isinstance(found, list)]
        is_recent = self.spec.specificationVersion >= 9
        _require(len({*map(len, lists)}) <= 1 and all(len(found) <= 128 for found in lists), "the lists do not match")
        _require(is_recent or len(lists) <= 1, "before iOS 18 only one input has a list of shapes")
        _require(is_recent or not (self.states or self.spec.description.functions), "that needs iOS 18")
        for feature in self.description.input:
            _require(_fits(default_shape(feature), self.inputs[feature.name].shape), "an input is not the program's")
            _require(all(allowed_shapes(feature)), "a range is empty or has no end, which an ML Program's must have")
        for feature, var in zip(self.description.output, self.function.outputs, strict=True):
            described = default_shape(feature)
            _require(feature.name == var.name and (not described or _fits(described, var.shape)), "an output differs")

    def _validate(self):
        from coremltools.converters.mil.mil.passes.defs.preprocess import NameSanitizer

        inputs, outputs = list(self.inputs.values()), self.function.outputs
        made = [var for op in self.function.operations for var in op.outputs]
        names = [var.name for var in inputs + made]
        sanitizer = NameSanitizer()
        _require(len(set(names)) == len(names), "a name is defined twice")
        _require(all(sanitizer.sanitize_name(name) == name for name in names), "a name is not an identifier")
        _require(inputs and all(var.child_ops for var in inputs), "there is no input, or one is never read")
        _require(len(set(outputs)) == len(outputs) and set(outputs) <= set(made), "an output has no operator")
        _require(all(re.match("[A-Za-z]", var.name) for var in inputs + outputs), "a feature starts with no letter")
        self._validate_shapes()
        for var in inputs + outputs:
            _require(
                numpy_type(var) in (np.float32, np.float16, np.int32), f"{var.name} has a type that no feature has"
            )
            _require(1 <= var.rank <= 5, f"{var.name} has rank {var.rank}")
        _require(all(var.rank <= 5 and 0 not in var.shape for var in made), "a value is empty, or of a rank over 5")
        for op in self.operations:
            for op_types, holds, fault in _RULES:
                _require(op.op_type not in op_types.split() or holds(op), f"{op.op_type}: {fault}")


def default_shape(feature):
    """The program gets a picture as planes of floats."""
    if feature.type.HasField("imageType"):
        image = feature.type.imageType
        return 1, 1 if image.colorSpace == image.GRAYSCALE else 3, image.height, image.width
    return tuple(feature.type.multiArrayType.shape)


def allowed_shapes(feature):
    """A list of shapes, or a tuple with a range for each axis."""
    array, image, default = feature.type.multiArrayType, feature.type.imageType, default_shape(feature)
    listed = [tuple(found.shape) for found in array.enumeratedShapes.shapes]
    listed += [(*default[:2], size.height, size.width) for size in image.enumeratedSizes.sizes]
    ranges = [*array.shapeRange.sizeRanges]
    if image.HasField("imageSizeRange"):
        ranges = [image.imageSizeRange.heightRange, image.imageSizeRange.widthRange]
    fixed = [range(size, size + 1) for size in default[: len(default) - len(ranges)]]
    return listed or (*fixed, *(range(found.lowerBound, found.upperBound + 1) for found in ranges))


def _fits(shape, inferred):
    """MIL's shapes have symbols for dynamic dimensions."""
    is_symbolic = coremltools().converters.mil.mil.types.symbolic.is_symbolic
    return len(shape) == len(inferred) and all(is_symbolic(b) or a == b for a, b in zip(shape, inferred))


def _on_state(op, arrays, state):
    if op.op_type == "coreml_update_state":
        state[op.state.name] = arrays[op.value]
        return [arrays[op.value]]
    return [state[op.input.name]] if op.op_type == "read_state" else None


def numpy_type(var):
    return coremltools().converters.mil.mil.types.nptype_from_builtin(var.dtype)


def _holds_large_integers(op):
    values = op.outputs[0].val if op.op_type == "const" else None
    return getattr(values, "dtype", None) == np.int32 and ((values > 2**24) | (values < -(2**24))).any()


def _is_constant(var):
    return var.op is not None and var.op.op_type.startswith("const")


# From coremltools' tests and issues, and from the Core ML builders of Chromium and ONNX Runtime.
_RULES = [
    ("batch_norm layer_norm", lambda op: op.x.rank < 5, "a fifth axis crashes off the CPU"),
    ("conv conv_transpose", lambda op: op.bias is None or _is_constant(op.bias), "the bias is not constant"),
    ("conv conv_transpose", lambda op: _is_constant(op.weight), "a filter that is computed at run time fails"),
    ("conv_transpose", lambda op: len(set(op.pad.val)) == 1, "uneven pads shift the result off the CPU"),
    ("gather", lambda op: op.indices.rank > 0, "a scalar index can crash"),
    ("layer_norm", lambda op: (np.diff(op.axes.val) == 1).all(), "axes that are not consecutive crash"),
    ("linear matmul", lambda op: numpy_type(op.x) != np.int32, "a product of integers fails to load"),
    ("matmul", lambda op: min(op.x.rank, op.y.rank) > 1, "a vector gives wrong answers"),
    ("matmul", lambda op: not op.transpose_y.val, "transpose_y can abort the GPU's compiler"),
    ("split", lambda op: len(op.outputs) > 1, "one part is not supported"),
    ("transpose", lambda op: op.x.rank > 1, "a vector is not supported"),
]


_IN_SEVERAL_STEPS = ("einsum", "layer_norm", "reduce_mean", "sigmoid", "softmax")


def _through_float32(x):
    """Core ML computes some int32 operators in float32, and does not say which. Here it is all of them."""
    if isinstance(x, list):
        return [*map(_through_float32, x)]
    if getattr(x, "dtype", None) != np.int32:
        return x
    return x.astype(np.float32).astype(np.int64).clip(max=2**31 - 1).astype(np.int32)


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _evaluate(op, arrays):
    given = {
        name: [arrays.get(v, v.val) for v in var] if isinstance(var, list | tuple) else arrays.get(var, var.val)
        for name, var in op.inputs.items()
    }
    _refuse_what_is_undefined(op, given)
    if op.op_type == "constexpr_blockwise_shift_scale":
        return [op.materialized_val_inference()]
    if op.op_type == "softplus" and given["x"].dtype == np.float16:  # As on the Neural Engine.
        return [np.where(given["x"] > 10.4, 0, np.logaddexp(0, given["x"]))]
    if op.op_type == "range_1d":  # Apple's gives up on a long one.
        return [np.arange(given["start"], given["end"], given["step"])]
    if op.op_type in KERNELS:
        widened = {name: x.astype(np.float64) if np.asarray(x).dtype.kind == "f" else x for name, x in given.items()}
        return [KERNELS[op.op_type](**widened)]
    # `value_inference` reads its inputs from the variables, so they hold the arrays for the length of the call.
    types = coremltools().converters.mil.mil.types
    before = {var: (var._sym_type, var._sym_val) for var in op.get_flattened_inputs() if var in arrays}
    if "keep_dims" in given:  # Recent NumPy refuses its own bool there.
        op.keep_dims._sym_val.val = bool(given["keep_dims"])
    try:
        for var in before:
            # NumPy would round each step to float16, and add up in float16 along some axes but not others.
            is_widened = op.op_type in _IN_SEVERAL_STEPS and var.dtype is types.fp16
            var._sym_type = (
                types.tensor(types.fp32 if is_widened else var.dtype, arrays[var].shape) if var.rank else var.sym_type
            )
            var._sym_val = var.sym_type()
            var._sym_val.val = arrays[var].astype(np.float32) if is_widened else arrays[var]
        results = op.value_inference()
    finally:
        for var, held in before.items():
            var._sym_type, var._sym_val = held
    return results if isinstance(results, list | tuple) else [results]


def _refuse_what_is_undefined(op, given):
    """NumPy has an answer to each of these, which Core ML does not promise."""
    if "indices" in given:
        data, indices = given.get("x", given.get("data")), given["indices"]
        sizes = data.shape[given["axis"]] if "axis" in given else np.array(data.shape[: indices.shape[-1]])
        _require(((indices >= 0) & (indices < sizes)).all(), f"{op.op_type} has an index out of range")
    if op.op_type == "slice_update":
        _require((given["begin"] >= 0).all() and (given["end"] <= given["x"].shape).all(), "an update is out of range")
    if op.op_type in ("floor_div", "mod"):
        _require(np.all(given["y"] != 0) and np.all(given["y"] != -1), f"{op.op_type} could trap")
    if op.op_type == "cast" and given["x"].dtype.kind == "f" and "int" in given["dtype"]:
        _require(not (np.abs(given["x"] % 1) > 0).any(), "a cast has to round")
    if op.op_type == "cast" and given["dtype"] in ("int8", "uint8"):
        _require(np.array_equal(given["x"].astype(given["dtype"]), given["x"]), "a cast overflows")
