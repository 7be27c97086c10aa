"""Show each backend and device, and for a missing one the reason and the remedy."""

import argparse
from dataclasses import asdict

from ..backends.base import DEVICES
from ..backends.registry import all_backends, describe_backend, missing_devices
from ..context import create_context
from ..machine import ONNX_RUNTIMES, describe_machine
from ..text import printable, table
from ..tools.reports import save_json
from . import options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_output(parser, "--json", "FILE", "save what is shown")


def run(args: argparse.Namespace) -> int:
    machine, backends = describe_machine(), all_backends()
    missing = {name: missing_devices(backend) for name, backend in backends.items()}
    default = create_context()._candidates.first
    notes = [
        f"The {name} backend has not yet run on Apple hardware. `webnn-native parity` checks it on yours."
        for name, backend in backends.items()
        if name == "coreml" and not backend.proven
    ] + _clashes(machine["packages"])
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
    if len(installed) < 2:
        return []
    # Removing either one takes the other's files along, so both go. The one that reaches a device comes back.
    return [
        f"{' and '.join(installed)} are both installed, and overwrite one another's files. To repair that:\n"
        f"  pip uninstall -y {' '.join(installed)}\n  pip install {installed[-1]}"
    ]
