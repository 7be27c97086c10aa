"""A folder with `config.json` and safetensors, as transformers saves it."""

import re
from pathlib import Path

from ...errors import OperationError
from ...file_changes import stamps_of
from ..safetensors import TYPES, load_weights
from .checkpoint import Checkpoint
from .families import family_of
from .layout import CONFIG, INDEX, WEIGHTS, files_in, shards_in, why_no_weights
from .mapped_file import MappedFile
from .settings import Settings, read_json
from .tensors import Tensor, Tensors

_ENCODINGS = {data_type: name for name, data_type in TYPES.items()}
_BASE_MODEL = re.compile(r"^(?:model\.|transformer\.|language_model\.)+")
# Buffers that older versions saved and none reads, and the parts that text never passes through.
_NOT_FOR_TEXT = re.compile(
    r".*\.rotary_emb\.inv_freq|rotary_emb\.inv_freq|h\.\d+\.attn\.(?:masked_)?bias"
    r"|(?:vision_tower|multi_modal_projector|multiple_choice_head)\..*"
)


def read_config(folder: Path) -> Settings:
    """Refuses a family that is not implemented, which is the better reason if the weights are of no use either."""
    config = Settings(folder / CONFIG, read_json(folder / CONFIG))
    family_of(config)
    return config


def read_folder(folder: Path) -> Checkpoint:
    stamps = stamps_of([folder / CONFIG])
    if not (folder / CONFIG).exists():
        raise OperationError(f"{folder} {why_no_weights(files_in(folder))}")
    config = read_config(folder)
    if (folder / WEIGHTS).exists():
        names = [WEIGHTS]
    elif (folder / INDEX).exists():
        stamps |= stamps_of([folder / INDEX])
        names = shards_in(folder / INDEX)
    else:
        raise OperationError(f"{folder} {why_no_weights(files_in(folder))}")
    found: dict[str, Tensor] = {}
    stored_names: dict[str, str] = {}
    for file in (MappedFile(folder / name) for name in names):
        stamps[file.path] = file.stamp
        for stored_name, data in load_weights(file.path).items():
            if _NOT_FOR_TEXT.fullmatch(name := _BASE_MODEL.sub("", stored_name)):
                continue
            if name in found:
                raise OperationError(f"{folder} has the tensor {name!r} twice")
            found[name] = Tensor(file, data.offset, data.shape, _ENCODINGS[data.data_type])
            stored_names[name] = stored_name
    return Checkpoint(config, Tensors(folder, found, stored_names), stamps)
