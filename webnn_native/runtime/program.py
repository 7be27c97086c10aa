"""An executable, with the record of where each of its operators runs."""

from typing import NamedTuple

from ..ir.graph import Origin
from ..placement import Site
from .executable import Executable


class Program(NamedTuple):
    executable: Executable
    sites: dict[Origin, Site]
    refused: dict[Origin, str]  # What the first backend could not run.
    held_bytes: int = 0  # About how much memory it has to itself.

    def noting(self, note: str) -> "Program":
        return self._replace(sites={origin: site.noting(note) for origin, site in self.sites.items()})

    def as_fallback(self, cause: str) -> "Program":
        return self._replace(sites={origin: site.as_fallback(cause) for origin, site in self.sites.items()})
