"""A TFLite file as a source."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ...ir import data_types, dims
from ...ir.graph import Value
from ...ir.weights import Weight
from ..builder import ImportBuilder
from ..plan import Host, Translation
from ..source import Declared, Resizable, Source, StateInput, Variable, inner_type
from .file import Subgraph, TfliteFile, read_file
from .tensors import MAX_DENSE_BYTES, StoredTensor, Unsupported, held_type
from .translate import Translator
from .variables import Key, Usage, called_subgraph


class TfliteSource(Source):
    def __init__(self, model: Path | bytes, outputs: Sequence[str] | None = None, name: str = "model.tflite") -> None:
        """`name` is what messages call a model that is given as bytes."""
        path, content = (Path(name), model) if isinstance(model, bytes) else (model, None)
        self.file = file = read_file(path, content)
        whole = file.signature_for(outputs)
        self.subgraph = subgraph = file.subgraphs[whole.subgraph]
        operators = subgraph.run_for(whole.outputs.values(), is_called=False)
        needed = {*whole.outputs.values(), *(index for operator in operators for index in operator.inputs)}
        is_cut = outputs is not None and list(outputs) != [whole.key]
        cut = frozenset(name for name, index in whole.inputs.items() if is_cut and index not in needed)
        self.signature = whole._replace(inputs={name: i for name, i in whole.inputs.items() if name not in cut})
        # The file does not say which dynamic axes are equal, so only a lone first axis gets a shared name.
        one_batch = sum(any(subgraph.tensors[index].dynamic[:1]) for index in self.signature.inputs.values()) == 1

        def declared(name: str, index: int, is_input: bool) -> Declared:
            tensor = subgraph.tensors[index]
            names = ["batch" if one_batch and not axis else f"{name}[{axis}]" for axis in range(len(tensor.shape))]
            sizes = zip(tensor.shape, tensor.dynamic, names)
            return (Resizable if is_input else Declared)(
                tensor.type, tuple(size if not free else dim if is_input else None for size, free, dim in sizes)
            )

        declared_inputs = {name: declared(name, index, True) for name, index in self.signature.inputs.items()}
        declared_outputs = {name: declared(name, index, False) for name, index in self.signature.outputs.items()}
        self._find_variables(declared_inputs, declared_outputs)
        super().__init__(
            path,
            frozenset([path] if content is None else ()),
            declared_inputs,
            declared_outputs,
            metadata={key: text for key, text in file.metadata.items() if not key.startswith("webnn_native.")},
            cut_inputs=cut,
            chosen_outputs=None if outputs is None else tuple(outputs),
            content=content,
        )

    def _find_variables(self, inputs: dict[str, Declared], outputs: dict[str, Declared]) -> None:
        """Each one that a run may assign is added to the inputs and the outputs. The others are weights."""
        translator = Translator(self.file, ImportBuilder(), {})
        with translator.reporting():
            usage = Usage(self.file, self.signature)
            self._initial = _initialized(self.file, self.subgraph, translator) if usage.read or usage.assigned else {}
            for key, tensor in usage.assigned.items():
                if key not in self._initial and key not in usage.read_first:
                    self._initial[key] = _zeros(tensor)
        self._assigned = usage.assigned.keys()
        self._keys: dict[str, Key] = {}
        self.variables = variables = dict[str, Variable]()
        for key in (key for key in usage.assigned if key in self._initial):
            name, initial = f"state:{key.name}", self._initial[key]
            while name in inputs or f"next_{name}" in outputs:
                name += "_"
            is_resource = isinstance(key.container, str)
            dynamic = usage.read[key].dynamic if key in usage.read else ()
            shape = [f"{name}[{axis}]" if any(dynamic[axis : axis + 1]) else n for axis, n in enumerate(initial.shape)]
            inputs[name] = StateInput(initial.data_type, tuple(shape))
            outputs[f"next_{name}"] = Declared(initial.data_type, None)
            self._keys[name], variables[name] = key, Variable(f"next_{name}", initial, is_transient=not is_resource)

    def add_operators(self, b: ImportBuilder, inputs: Mapping[str, Value]) -> dict[str, tuple[Value, str]]:
        return self._walk(Translator(self.file, b, inputs), inputs)

    def _translate_into(
        self, b: ImportBuilder, inputs: Mapping[str, Value], host: Host | None, distrusted: Collection[Hashable]
    ) -> Translation:
        translator = Translator(self.file, b, inputs, host is not None, distrusted)
        outputs, steps = self._walk(translator, inputs), translator.recorded
        return (steps and steps.translation(outputs, self.files)) or self._as_graph(b, outputs)

    def _walk(self, translator: Translator, inputs: Mapping[str, Value]) -> dict[str, tuple[Value, str]]:
        signature, tensors = self.signature, self.subgraph.tensors
        for kind, side in (("input", signature.inputs), ("output", signature.outputs)):
            for name, index in side.items():
                if inner_type(type := tensors[index].type) not in data_types.ALL:
                    translator.obstacles.setdefault(f"an {kind} of {type}", []).append(name)
        translator.flags = {inputs[name] for name in signature.inputs if self.inputs[name].type == "bool"}
        translator.data_inputs = {n for n in inputs if n in self._keys or self.inputs[n].type in data_types.FLOATS}
        translator.variables = {key: Value.of(weight) for key, weight in self._initial.items()}
        translator.variables.update((key, inputs[name]) for name, key in self._keys.items())
        translator.assignable = self._assigned
        given = {index: inputs[name] for name, index in signature.inputs.items()}
        with translator.reporting():
            results = translator.run(self.subgraph, given, list(signature.outputs.values()), 0)
            after = {self.variables[name].output: translator.variables[key] for name, key in self._keys.items()}
            if any(translator.variables[key].data_type != inputs[name].data_type for name, key in self._keys.items()):
                raise Unsupported("whose type changes")
        found = {name: value for name, value in zip(signature.outputs, results) if value is not None}
        outputs = {name: (value, tensors[signature.outputs[name]].type) for name, value in found.items()}
        return outputs | {name: (value, value.data_type) for name, value in after.items()}


def _initialized(file: TfliteFile, subgraph: Subgraph, translator: Translator) -> dict[Key, Weight]:
    """What the subgraphs that run once, before all else, leave in the variables."""
    for operator in (operator for operator in subgraph.operators if operator.code == "CALL_ONCE"):
        translator.run(called_subgraph(file, operator.options.get("init_subgraph_index", 0), 0), {}, (), 1)
    return {
        key: value.weight or Weight.borrowing(translator.evaluator.constant(value), value.data_type)
        for key, value in translator.variables.items()
    }


def _zeros(tensor: StoredTensor) -> Weight:
    """An LSTM's state is held as the real numbers that it stands for."""
    type = "float32" if tensor.is_variable and tensor.is_quantized else held_type(tensor.type)
    if data_types.byte_length(type, dims.number(dims.product(filter(None, tensor.shape)))) > MAX_DENSE_BYTES:
        raise Unsupported(f"of over {MAX_DENSE_BYTES >> 30} GiB")
    return Weight.borrowing(np.zeros(tensor.shape, data_types.STORAGE[type]), type)
