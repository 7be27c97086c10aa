"""Finding `coreai-core`, and importing it when it is first used."""

import importlib
import importlib.metadata
from typing import Any, TypeAlias

# It is a beta, and writing an asset takes parts of it that are not public. `pyproject.toml` names the same release.
RELEASE = "1.0.0b3"

Tensor: TypeAlias = Any  # A `coreai.authoring.Value`.


class _Lazy:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        found = getattr(importlib.import_module(self._module), name)
        setattr(self, name, found)
        return found


ai = _Lazy("coreai.authoring")
runtime = _Lazy("coreai.runtime")
# For what `coreai.authoring` cannot say: any names, state, composite operators, and constants that are not copied.
mlir = _Lazy("coreai._compiler.ir")
dialect = _Lazy("coreai._compiler.dialects.coreai")


def why_unusable() -> str | None:
    remedy = 'install it with: pip install "webnn-native[coreai]"'
    try:
        release = importlib.metadata.version("coreai-core")
        if release != RELEASE:
            return f"it needs coreai-core {RELEASE}, and this is {release}; {remedy}"
        importlib.import_module("coreai.authoring")
    except importlib.metadata.PackageNotFoundError:
        return f"coreai-core is not installed; on Apple silicon or Linux x86-64, {remedy}"
    except ImportError as error:
        return f"coreai-core does not load: {error}"
    return None
