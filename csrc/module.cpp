// The Python face of the extension; webnn_native/_native.pyi documents it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <cstdlib>
#include <system_error>

#include "buffer.h"
#include "convert.h"
#include "leases.h"
#include "log_filter.h"
#include "mapping.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace {

template <typename T>
using Contiguous = py::array_t<T, py::array::c_style>;

// Holding the export, not just a reference, also stops the owner from being resized or closed.
webnn::Buffer borrow(const py::buffer& source) {
    auto view = std::make_shared<py::buffer_info>(source.request());
    if (!PyBuffer_IsContiguous(view->view(), 'C')) throw py::type_error("only contiguous memory can be borrowed");
    return {view, static_cast<std::uint8_t*>(view->ptr), static_cast<std::size_t>(view->view()->len), true};
}

template <typename Source, typename Target, typename Convert>
auto convert(const Contiguous<Source>& source, Contiguous<Target>& target, Convert run) {
    const Source* from = source.data();
    Target* to = target.mutable_data();
    if (source.size() != target.size()) throw py::value_error("source and target differ in size");
    const auto from_address = reinterpret_cast<std::uintptr_t>(from);
    const auto to_address = reinterpret_cast<std::uintptr_t>(to);
    if (from_address % alignof(Source) != 0 || to_address % alignof(Target) != 0) {
        throw py::value_error("source and target must be aligned");
    }
    const auto count = static_cast<std::size_t>(source.size());
    if (from_address < to_address + count * sizeof(Target) && to_address < from_address + count * sizeof(Source)) {
        throw py::value_error("source and target overlap");
    }
    py::gil_scoped_release unlocked;
    return run(from, to, count);
}

bool are_like(const py::handle& inputs, const py::tuple& forms) {
    if (!PyDict_CheckExact(inputs.ptr()) || py::len(inputs) != forms.size()) return false;
    for (const py::handle& entry : forms) {
        const auto form = py::reinterpret_borrow<py::tuple>(entry);
        const py::handle given = PyDict_GetItem(inputs.ptr(), py::object(form[0]).ptr());
        if (!given || Py_TYPE(given.ptr()) != py::detail::npy_api::get().PyArray_Type_) return false;
        const auto array = py::reinterpret_borrow<py::array>(given);
        constexpr int kCArray = py::array::c_style | py::detail::npy_api::NPY_ARRAY_ALIGNED_;
        if (!array.dtype().is(form[1]) || (array.flags() & kCArray) != kCArray || !array.writeable()) return false;
        const py::tuple shape = form[2];
        if (static_cast<py::ssize_t>(shape.size()) != array.ndim()) return false;
        for (py::ssize_t axis = 0; axis < array.ndim(); ++axis) {
            if (PyLong_AsSsize_t(PyTuple_GET_ITEM(shape.ptr(), axis)) != array.shape()[axis]) return false;
        }
    }
    return true;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
    py::register_local_exception_translator([](std::exception_ptr thrown) {
        try {
            if (thrown) std::rethrow_exception(thrown);
        } catch (const std::system_error& error) {
#ifdef _WIN32
            PyErr_SetFromWindowsErr(error.code().value());
#else
            errno = error.code().value();
            PyErr_SetFromErrno(PyExc_OSError);
#endif
        }
    });

    py::class_<webnn::Buffer>(module, "Buffer", py::buffer_protocol()).def_buffer([](webnn::Buffer& buffer) {
        return py::buffer_info(buffer.data, static_cast<py::ssize_t>(buffer.size), buffer.read_only);
    });

    module.def("allocate", &webnn::allocate, "size"_a, py::call_guard<py::gil_scoped_release>());
    module.def("are_like", &are_like, "inputs"_a, "forms"_a);
    module.def("borrow", &borrow, "source"_a);
    module.def("map_file", &webnn::map_file, "path"_a, "offset"_a, "size"_a, py::call_guard<py::gil_scoped_release>());
    module.def("guard_file", &webnn::guard_file, "path"_a, py::call_guard<py::gil_scoped_release>());
    module.def("lost_file", &webnn::lost_file);
    module.def("start_log_filter", &webnn::start_log_filter, "pattern"_a);
    module.def("stop_log_filter", &webnn::stop_log_filter);
    module.def("start_log_filter_at_exit", [] { std::atexit([] { webnn::start_log_filter(""); }); });
    module.def("stop_log_filter_at_exit", [] { std::atexit(webnn::stop_log_filter); });
    module.def(
        "narrow",
        [](const Contiguous<std::int64_t>& source, Contiguous<std::int32_t>& target) {
            return convert(source, target, webnn::narrow);
        },
        "source"_a.noconvert(), "target"_a.noconvert());
    module.def(
        "widen",
        [](const Contiguous<std::int32_t>& source, Contiguous<std::int64_t>& target) {
            convert(source, target, webnn::widen);
        },
        "source"_a.noconvert(), "target"_a.noconvert());
}
