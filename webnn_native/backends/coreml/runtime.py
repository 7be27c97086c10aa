"""The `coreml` backend."""

from ..base import Backend, Settings


class CoreMLBackend(Backend):
    name = "coreml"

    @classmethod
    def missing(cls, device: str, settings: Settings) -> str | None:
        return "it needs macOS"
