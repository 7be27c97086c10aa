"""A checkpoint as a source, with the inputs and outputs of Optimum's ONNX exports."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...errors import ValidationError
from ...file_changes import check_unchanged
from ...ir.graph import Value
from ..builder import ImportBuilder
from ..source import Declared, Source
from .families import read_transformer
from .folder import read_folder
from .gguf_model import read_gguf
from .layers import CACHE_PARTS, GraphWriter

_BATCH, _LENGTH, _PAST, _TOTAL = "batch_size", "sequence_length", "past_sequence_length", "total_sequence_length"


class CheckpointSource(Source):
    """`path` is a folder with `config.json`, or a GGUF file."""

    def __init__(self, path: Path, outputs: Sequence[str] | None = None) -> None:
        checkpoint = read_folder(path) if path.is_dir() else read_gguf(path)
        self._model = model = read_transformer(checkpoint)
        (vocabulary, width), layers = model.embedding.shape, len(model.layers)

        def cache(name: str, length: str, count: int) -> dict[str, Declared]:
            declared = Declared("float32", (_BATCH, model.heads.keys, length, model.heads.width))
            return {f"{name}.{index}.{part}": declared for index in range(count) for part in CACHE_PARTS}

        own = {"logits": Declared("float32", (_BATCH, _LENGTH, vocabulary)), **cache("present", _TOTAL, layers)}
        states = ["last_hidden_state", *(f"hidden_states.{index}" for index in range(layers + 1))]
        known = own | dict.fromkeys(states, Declared("float32", (_BATCH, _LENGTH, width)))
        if unknown := [name for name in outputs or () if name not in known]:
            raise ValidationError(
                f"{path.name} has no values {unknown}. It has logits, last_hidden_state, hidden_states.0 to "
                f"hidden_states.{layers}, and present.0.key to present.{layers - 1}.value"
            )
        chosen = {name: known[name] for name in outputs or own}
        self._layer_count = max(_layers_before(name, layers) for name in chosen)
        pasts = cache("past_key_values", _PAST, self._layer_count)
        inputs = {
            "input_ids": Declared("int64", (_BATCH, _LENGTH)),
            "attention_mask": Declared("int64", (_BATCH, _TOTAL)),
            "position_ids": Declared("int64", (_BATCH, _LENGTH)),
        }
        super().__init__(
            path,
            frozenset(checkpoint.stamps),
            inputs | pasts,
            chosen,
            metadata={
                "model_type": checkpoint.config.text("model_type"),
                "max_position_embeddings": str(model.max_length),
            },
            cut_inputs=frozenset(cache("past_key_values", _PAST, layers).keys() - pasts.keys()),
            chosen_outputs=None if outputs is None else tuple(outputs),
        )
        check_unchanged(checkpoint.stamps)

    def add_operators(self, b: ImportBuilder, inputs: Mapping[str, Value]) -> dict[str, tuple[Value, str]]:
        writer = GraphWriter(b, self._model, inputs)
        writer.write(self._layer_count)
        return {name: (writer.values[name]._value, "float32") for name in self._declared_outputs}


def _layers_before(output: str, layers: int) -> int:
    kind, *place = output.split(".")
    return int(place[0]) + (kind == "present") if place else layers
