// Reads a kernel's arguments from the dict that Python passes. Only bindings.cpp includes this.
//
// A tensor is read through its Python attributes, so that no binary depends on a version of torch.
// A loop in Python could do the same, but would take longer than launching a kernel on a GPU does.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "common/array.h"

namespace gridkit {

namespace py = pybind11;

// A string that Python looks up by its address. It is never freed.
inline py::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

class Arguments {
 public:
  explicit Arguments(const py::dict& given) : given_(given) {}

  template <class T>
  T read(py::handle name) {
    const py::handle value = PyDict_GetItem(given_.ptr(), name.ptr());
    if (!value) throw py::type_error("expected the argument " + name.cast<std::string>());
    if constexpr (std::is_same_v<T, Array>) {
      return array(value);
    } else {
      py::detail::make_caster<T> number;
      if (number.load(value, /*convert=*/true)) return number;
      throw py::type_error("expected " + name.cast<std::string>() + " to fit its type, found " +
                           py::repr(value).cast<std::string>());
    }
  }

 private:
  static py::object checked(PyObject* result) {
    if (result == nullptr) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  static py::object call(py::handle object, py::handle method) {
    return checked(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
  }

  // None, a tensor, a tensor in a tuple of one (`Strided`), or (address, dtype, shape).
  Array array(py::handle value) {
    static const py::handle kContiguous = interned("contiguous");
    if (value.is_none()) return {};
    if (!PyTuple_Check(value.ptr())) {
      py::object contiguous = call(value, kContiguous);
      if (contiguous.is(value)) return from_tensor(value);
      return from_tensor(copies_.emplace_back(std::move(contiguous)));
    }
    const auto fields = py::reinterpret_borrow<py::tuple>(value);
    if (fields.size() == 1) return from_tensor(fields[0]);
    return from_parts(fields[0], fields[1], fields[2]);
  }

  Array from_tensor(py::handle tensor) {
    static const py::handle kDevice = interned("device"), kAddress = interned("data_ptr"),
                            kDtype = interned("dtype"), kShape = interned("shape");
    py::object device = py::getattr(tensor, kDevice);
    require(!device_ || device.equal(device_), "one device");
    device_ = std::move(device);
    const py::handle code = PyDict_GetItem(dtype_codes(), py::getattr(tensor, kDtype).ptr());
    require(bool(code), "the dtypes that its kernels.h states");
    return from_parts(call(tensor, kAddress), code, py::getattr(tensor, kShape));
  }

  static Array from_parts(py::handle address, py::handle dtype, py::handle shape) {
    require(PyTuple_Check(shape.ptr()) && PyTuple_GET_SIZE(shape.ptr()) <= Array::kMaxRank,
            "arrays of at most 5 axes");
    Array array;
    array.address = reinterpret_cast<void*>(address.cast<uintptr_t>());
    array.dtype = DType(dtype.cast<int>());
    array.rank = int(PyTuple_GET_SIZE(shape.ptr()));
    for (int axis = 0; axis < array.rank; ++axis) {
      array.shape[axis] = py::handle(PyTuple_GET_ITEM(shape.ptr(), axis)).cast<int64_t>();
    }
    return array;
  }

  static PyObject* dtype_codes() {
    // Not set by its initialiser, whose lock could deadlock with the GIL.
    static PyObject* codes = nullptr;
    if (codes == nullptr) {
      py::object found = py::module_::import("gridkit.native.launch").attr("DTYPE_CODES");
      codes = found.release().ptr();
    }
    return codes;
  }

  const py::dict& given_;
  py::object device_;               // Of the tensors so far.
  std::vector<py::object> copies_;  // Kept alive, as the kernel gets only their addresses.
};

}  // namespace gridkit
