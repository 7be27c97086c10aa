"""A fixed set of small models from the hub, so that machines can be compared by people who share no model."""

from collections.abc import Iterator

import numpy as np

from ...context import create_context
from ...generate.tokenizer import Tokenizer
from ...importers import hub
from ...ir.data_types import Array
from ...loading import load
from ...model import Model
from ..subjects import Subject

VERSION = 1  # It changes with the models, their revisions and their inputs.
_MINILM = "hf://Xenova/all-MiniLM-L6-v2@751bff37182d3f1213fa05d7196b954e230abad9"
_SMOLLM2 = "hf://HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
# For each model: its repository, its file, and how many tokens of the text it gets.
_MODELS = {
    "minilm": (_MINILM, "onnx/model.onnx", 128),
    "minilm-int8": (_MINILM, "onnx/model_quantized.onnx", 128),
    "smollm2-135m": (_SMOLLM2, "config.json", 32),
}
_TEXT = (
    "The ferry leaves the harbour at seven, when the fishing boats are already on their way back. Most of the "
    "passengers work on the island, and they take the same seats every morning. In winter the crossing is rough and "
    "takes nearly an hour, so the crew sells more tea than tickets. In summer there are visitors with bicycles, who "
    "ask how deep the water is and whether the lighthouse can be climbed. The captain has answered both questions "
    "for twenty years. A bridge has been planned three times, and each time the cost was found to be too high. "
    "Nobody on board seems to mind, although the last boat home is often late and the timetable on the pier has not "
    "been right since the old engine was replaced."
)


def subjects() -> Iterator[Subject]:
    for name, (repository, file, length) in _MODELS.items():
        model = load(f"{repository}/{file}", create_context(backend="reference"))
        described = hub.download(hub.HubName.parse(f"{repository}/tokenizer.json"))
        ids = Tokenizer(described.read_text("utf-8"), described).encode(_TEXT)
        yield Subject.of(model, _inputs(model, np.resize(ids, (1, length))))._replace(name=name)


def _inputs(model: Model, ids: Array) -> dict[str, Array]:
    """One sequence, with nothing in the KV cache."""
    known = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
        "position_ids": np.arange(ids.size)[None],
    }
    return {
        name: known[name]
        if name in known
        else np.zeros([1, *(d if isinstance(d, int) else 0 for d in found.shape[1:])])
        for name, found in model.inputs.items()
    }
