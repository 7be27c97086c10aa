import os
import sys
import sysconfig
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

if sys.platform == "darwin":
    # Without this pybind11 asks for macOS 10.14, which has no std::filesystem. setuptools refuses a release that is
    # older than the one Python was built for, so the target is only ever raised.
    name = "MACOSX_DEPLOYMENT_TARGET"
    releases = filter(None, ("11.0", os.environ.get(name), sysconfig.get_config_var(name)))
    os.environ[name] = max(map(str, releases), key=lambda release: [*map(int, release.split("."))])

# No -march flag: a wheel has to run on every processor of its architecture.
extension = Pybind11Extension(
    "webnn_native._native",
    sorted(path.as_posix() for path in Path("csrc").glob("*.cpp")),
    depends=sorted(path.as_posix() for path in Path("csrc").glob("*.h")),
    extra_link_args=["-pthread"] if sys.platform == "linux" else [],
    cxx_std=17,
)
setup(ext_modules=[extension])
