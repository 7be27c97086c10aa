"""The `directml` backend."""

from ..base import Backend, Settings


class DirectMLBackend(Backend):
    name = "directml"

    @classmethod
    def missing(cls, device: str, settings: Settings) -> str | None:
        return "it needs Windows"
