"""Execution providers that come in a library of their own."""

import importlib
import os
import threading
from pathlib import Path
from typing import Any

from ...errors import NotSupportedError
from .session import import_runtime
from .vendors import WEBGPU, full_name, traits_of

_registering = threading.Lock()


def plugged_devices() -> list[Any]:
    """The runtime's records of the devices that registered libraries offer."""
    return [found for found in import_runtime().get_ep_devices() if "library_path" in found.ep_metadata]


def plug_in(library: Path, provider: str | None) -> list[Any]:
    """The devices that the providers of a library offer. It is registered unless it already has some."""

    def offered() -> list[Any]:
        return [found for found in plugged_devices() if Path(found.ep_metadata["library_path"]).resolve() == library]

    # Some providers, as QNN does, take the name that they are registered under.
    name = provider or full_name(library.stem.rpartition("onnxruntime_providers_")[2])
    with _registering:
        if not offered():
            try:
                import_runtime().register_execution_provider_library(name, str(library))
            except Exception as error:  # Its exceptions have no common base.
                raise NotSupportedError(f"cannot load the provider library {library}: {error}") from error
            if not offered():
                import_runtime().unregister_execution_provider_library(name)
        return offered()


def plug_in_package(provider: str) -> list[Any]:
    """The same for a provider whose library is in a Python package."""
    traits = traits_of(provider)
    try:
        package = importlib.import_module(str(traits.package))
    except ImportError as error:
        raise NotSupportedError(f"{error}; install it with: {traits.install}") from error
    library = Path(package.get_library_path()).resolve()
    if (offered := plug_in(library, provider)) or provider != WEBGPU:
        return offered
    # The plug-in looks for a GPU on the PCI bus, which containers often hide. `why_no_gpu` has already made sure.
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    return plug_in(library, provider)
