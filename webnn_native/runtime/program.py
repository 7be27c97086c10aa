"""An executable, with the record of where each of its operators runs."""

from collections import UserDict
from collections.abc import MutableMapping
from typing import NamedTuple, cast

from ..ir.graph import Origin
from ..placement import Site
from .executable import Executable


class _Noted(UserDict[Origin, Site]):
    """A view, since an executable that changes how it runs updates the sites that it was made with."""

    def __init__(self, sites: MutableMapping[Origin, Site], note: str) -> None:
        self.data, self._note = cast("dict[Origin, Site]", sites), note

    def __getitem__(self, origin: Origin) -> Site:
        return self.data[origin].noting(self._note)


class Program(NamedTuple):
    executable: Executable
    sites: MutableMapping[Origin, Site]
    refused: dict[Origin, str]  # What the first backend could not run.
    held_bytes: int = 0  # About how much memory it has to itself.

    def noting(self, note: str) -> "Program":
        return self._replace(sites=_Noted(self.sites, note))

    def as_fallback(self, cause: str) -> "Program":
        return self._replace(sites={origin: site.as_fallback(cause) for origin, site in self.sites.items()})
