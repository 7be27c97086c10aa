"""Show each backend and device, and for a missing one the reason and the remedy."""

import argparse
import platform
import sys
from dataclasses import asdict

from ..backends.base import DEVICES
from ..backends.gpu import has_nvidia_driver
from ..backends.onnxruntime import windows_ml
from ..backends.onnxruntime.providers import why_not_cuda
from ..backends.onnxruntime.vendors import CUDA_PACKAGE, INSTALL_CUDA, QNN, traits_of
from ..backends.registry import all_backends, describe_backend, missing_devices
from ..context import create_context
from ..machine import ONNX_RUNTIMES, describe_machine
from ..text import printable, table
from ..tools.reports import save_json
from . import options

_QNN = "onnxruntime-qnn"
_WITH_EXTRAS = {"onnxruntime-gpu": CUDA_PACKAGE, "onnxruntime-windowsml": windows_ml.PACKAGE}


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_output(parser, "--json", "FILE", "save what is shown")
    parser.add_argument(
        "--download-providers",
        action="store_true",
        help="let Windows install its NPU and GPU providers for this machine",
    )


def run(args: argparse.Namespace) -> int:
    if args.download_providers:
        windows_ml.download_providers()
    machine, backends = describe_machine(), all_backends()
    missing = {name: missing_devices(backend) for name, backend in backends.items()}
    default = create_context()._candidates.first
    notes = [
        f"The {name} backend has not yet run on Apple hardware. `webnn-native parity` checks it on yours."
        for name, backend in backends.items()
        if name in ("coreai", "coreml") and not backend.proven
    ]
    notes += _clashes(machine["packages"]) + _providers_to_install(machine["packages"]) + _windows_ml()
    rows = []
    for name, reasons in missing.items():
        devices: dict[str, list[str]] = {}
        for device in DEVICES:
            devices.setdefault(f"missing: {reasons[device]}" if device in reasons else "available", []).append(device)
        rows += [(name, ", ".join(kinds), state) for state, kinds in devices.items()]
    print(
        printable(f"{machine['system']}, {machine['processor']}, {machine['cores']} cores, Python {machine['python']}")
    )
    print(", ".join(f"{name} {version}" for name, version in machine["packages"].items()), end="\n\n")
    print(table(("backend", "device", "state"), rows), end="\n\n")
    print(f'"auto" takes {default.name} on the {default.device.upper()}.', *notes, sep="\n")
    if args.json:
        found = [asdict(describe_backend(name, reasons)) | {"missing": reasons} for name, reasons in missing.items()]
        auto = {"backend": default.name, "device": default.device}
        with options.blaming_the_file():
            save_json(args.json, "info", {"backends": found, "auto": auto, "notes": notes})
    return 0


def _clashes(packages: dict[str, str]) -> list[str]:
    installed = [name for name in ONNX_RUNTIMES if name in packages]
    if not packages.get(_QNN, "1.").startswith("1."):  # From release 2 on it is a plug-in, which needs another one.
        installed.remove(_QNN)
    if len(installed) < 2:
        return []
    wanted = _WITH_EXTRAS.get(installed[-1], installed[-1])
    # Removing either one takes the other's files along, so both go. The one that reaches a device comes back.
    return [
        f"{' and '.join(installed)} are both installed, and overwrite one another's files. To repair that:\n"
        f"  pip uninstall -y {' '.join(installed)}\n  pip install {wanted}"
    ]


def _providers_to_install(packages: dict[str, str]) -> list[str]:
    notes = []
    if has_nvidia_driver() and packages.keys().isdisjoint({"onnxruntime-directml", "onnxruntime-windowsml"}):
        if "onnxruntime-gpu" not in packages:
            notes.append(f"This machine has NVIDIA's driver. To use CUDA:\n  {INSTALL_CUDA}")
        elif reason := why_not_cuda():
            notes.append(f"CUDA is not used: {reason}")
    if _QNN in packages:
        notes.append('For the NPU, pass device="npu", backend_options={"provider": "QNN"}.')
    elif "qualcomm" in platform.processor().lower() and "windowsml" not in packages:
        notes.append(f"To use Qualcomm's NPU:\n  {traits_of(QNN).install}")
    return notes


def _windows_ml() -> list[str]:
    catalog = windows_ml.catalog()
    if not catalog.has_package and sys.platform != "win32":
        return []
    return [f"Windows ML: {printable(str(found))}" for found in catalog.providers or [catalog.problem]]
