from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

# No -march flag: a wheel has to run on every processor of its architecture.
extension = Pybind11Extension(
    "webnn_native._native",
    ["csrc/buffer.cpp", "csrc/convert.cpp", "csrc/module.cpp"],
    depends=["csrc/buffer.h", "csrc/convert.h"],
    cxx_std=17,
)
setup(ext_modules=[extension])
