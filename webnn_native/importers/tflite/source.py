"""A TFLite file as a source."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...ir.graph import Value
from ..builder import ImportBuilder
from ..source import Declared, Source
from .file import read_file
from .translate import translate


class TfliteSource(Source):
    def __init__(self, model: Path | bytes, outputs: Sequence[str] | None = None, name: str = "model.tflite") -> None:
        """`name` is what messages call a model that is given as bytes."""
        path, content = (Path(name), model) if isinstance(model, bytes) else (model, None)
        self.file = file = read_file(path, content)
        whole = file.signature_for(outputs)
        self.subgraph = subgraph = file.subgraphs[whole.subgraph]
        needed = subgraph.needed_for(whole.outputs.values())[1]
        is_cut = outputs is not None and list(outputs) != [whole.key]
        cut = frozenset(name for name, index in whole.inputs.items() if is_cut and index not in needed)
        self.signature = whole._replace(inputs={name: i for name, i in whole.inputs.items() if name not in cut})
        # The file does not say which dynamic axes are equal, so only a lone first axis gets a shared name.
        one_batch = sum(any(subgraph.tensors[index].dynamic[:1]) for index in self.signature.inputs.values()) == 1

        def declared(name: str, index: int, is_input: bool) -> Declared:
            tensor = subgraph.tensors[index]
            names = ["batch" if one_batch and not axis else f"{name}[{axis}]" for axis in range(len(tensor.shape))]
            sizes = zip(tensor.shape, tensor.dynamic, names)
            return Declared(
                tensor.type, tuple(size if not free else dim if is_input else None for size, free, dim in sizes)
            )

        super().__init__(
            path,
            frozenset([path] if content is None else ()),
            {name: declared(name, index, True) for name, index in self.signature.inputs.items()},
            {name: declared(name, index, False) for name, index in self.signature.outputs.items()},
            metadata={key: text for key, text in file.metadata.items() if not key.startswith("webnn_native.")},
            cut_inputs=cut,
            chosen_outputs=None if outputs is None else tuple(outputs),
            content=content,
        )

    def add_operators(self, b: ImportBuilder, inputs: Mapping[str, Value]) -> dict[str, tuple[Value, str]]:
        results = translate(self.file, self.signature, b, inputs)
        return {name: (results[name], self.subgraph.tensors[i].type) for name, i in self.signature.outputs.items()}
