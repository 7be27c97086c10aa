"""The NPU and GPU providers that Windows installs and updates, found through Microsoft's `windowsml` package.

The catalogue's own registration does not reach Python's ONNX Runtime, so only each library's path is taken from it.
"""

import functools
import re
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import NotSupportedError
from .plug_ins import plug_in
from .vendors import SUFFIX, full_name

PACKAGE = '"windowsml[with-ort]"'  # The extra brings the matching onnxruntime-windowsml.
INSTALL = f"pip uninstall -y onnxruntime onnxruntime-directml onnxruntime-gpu; pip install --force-reinstall {PACKAGE}"
DOWNLOAD = "webnn-native info --download-providers"

_BAD_EXE_FORMAT = re.compile(r"\berror:? 193\b", re.IGNORECASE)  # The text after the number is translated.


class Managed(NamedTuple):
    name: str
    devices: tuple[str, ...] = ()
    library: Path | None = None
    problem: str | None = None  # Why it cannot be used.
    is_certified: bool = True  # Unless the catalogue says otherwise. One that is not is used only by name.

    def __str__(self) -> str:
        state = self.problem or f"ready for the {' and '.join(map(str.upper, self.devices))}"
        return f"{self.name.removesuffix(SUFFIX)}: {state}{'' if self.is_certified else ' (not certified)'}"


class Catalog(NamedTuple):
    providers: tuple[Managed, ...] = ()
    problem: str | None = None  # Why there are none.
    has_package: bool = True
    handle: Any = None  # Kept open, since it owns what it has found.


@functools.cache
def catalog() -> Catalog:
    """Registers each provider that is on the machine. It downloads nothing."""
    try:
        from windowsml import EpCatalog

        handle = EpCatalog()
        providers = tuple(map(_registered, handle.find_all_providers()))
    except ImportError:
        return Catalog(problem=f"it is not installed; get it with: {INSTALL}", has_package=False)
    except OSError as error:
        return Catalog(problem=f"its catalogue did not open ({error}); it needs Windows 11 24H2 or later")
    return Catalog(providers, None if providers else "it has no provider for this machine", handle=handle)


def download_providers() -> None:
    """Lets Windows install those that suit the machine and are not on it. Raises `NotSupportedError`."""
    if (found := catalog()).handle is None:
        raise NotSupportedError(f"Windows ML: {found.problem}")
    failures = []
    for entry in found.handle.find_all_providers():
        try:
            if entry.ready_state.name == "NotPresent":
                entry.ensure_ready()
        except OSError as error:
            failures.append(f"{entry.name}: {error}")
    catalog.cache_clear()
    if failures:
        raise NotSupportedError(f"Windows could not install {'; '.join(failures)}")


def _registered(entry: Any) -> Managed:
    found = Managed(full_name(entry.name))
    try:
        found = found._replace(is_certified=entry.certification.name != "Uncertified")
        if entry.ready_state.name == "NotPresent":
            return found._replace(problem=f"not downloaded; get it with: {DOWNLOAD}")
        if entry.ready_state.name == "NotReady":  # It is installed, and only has to be added to this process.
            entry.ensure_ready()
        if entry.ready_state.name != "Ready" or not entry.library_path:
            return found._replace(problem="Windows did not make it ready")
        library = Path(entry.library_path).resolve()
        records = plug_in(library, entry.name)
    except (OSError, ValueError) as error:  # The second is for a state that the package does not know.
        return found._replace(problem=f"Windows could not make it ready ({error})")
    except NotSupportedError as error:
        if _BAD_EXE_FORMAT.search(str(error)):
            python = sysconfig.get_platform()
            return found._replace(problem=f"built for another processor than this Python ({python}); use a native one")
        return found._replace(problem=str(error))
    devices = tuple(dict.fromkeys(record.device.type.name.lower() for record in records))
    return found._replace(devices=devices, library=library, problem=None if devices else "it found no device")
