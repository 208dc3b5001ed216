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

class Arguments : public Allocator {
 public:
  // `workspace` is a Python function. From the first tensor and a number of bytes, it makes an
  // array.
  Arguments(const py::dict& given, py::handle workspace) : given_(given), workspace_(workspace) {}

  // A kernel calls this, without the GIL.
  void* allocate(int64_t bytes) override {
    const py::gil_scoped_acquire gil;
    return array(kept_.emplace_back(workspace_(first_, bytes))).address;
  }

  template <class T>
  T read(py::handle name) {
    const py::handle value = PyDict_GetItem(given_.ptr(), name.ptr());
    if (!value) throw py::type_error("expected the argument " + name.cast<std::string>());
    if constexpr (std::is_same_v<T, Array>) {
      return array(value);
    } else if constexpr (std::is_same_v<T, std::vector<int32_t>>) {
      return integers(value);
    } else if constexpr (std::is_same_v<T, std::vector<double>>) {
      T numbers;
      for (const py::handle item : value) numbers.push_back(item.cast<double>());
      return numbers;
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

  static int64_t number(PyObject* value) {
    int overflow;
    const int64_t result = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (result == -1 && PyErr_Occurred()) throw py::error_already_set();
    require(overflow == 0, "integers of at most 64 bits");
    return result;
  }

  static std::vector<int32_t> integers(py::handle value) {
    if (value.is_none()) return {};
    const py::object items = checked(PySequence_Fast(value.ptr(), "expected a list of integers"));
    std::vector<int32_t> numbers(PySequence_Fast_GET_SIZE(items.ptr()));
    for (size_t at = 0; at < numbers.size(); ++at) {
      const int64_t wide = number(PySequence_Fast_GET_ITEM(items.ptr(), at));
      numbers[at] = int32_t(wide);
      require(numbers[at] == wide, "lists of 32-bit integers");
    }
    return numbers;
  }

  // None, a tensor, a tensor of any strides in a tuple of one, or (address, dtype, shape).
  Array array(py::handle value) {
    static const py::handle kContiguous = interned("contiguous");
    if (value.is_none()) return {};
    if (!PyTuple_Check(value.ptr())) {
      py::object contiguous = call(value, kContiguous);
      if (contiguous.is(value)) return from_tensor(value);
      return from_tensor(kept_.emplace_back(std::move(contiguous)));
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
    if (!device_) device_ = std::move(device), first_ = tensor;
    const py::handle code = PyDict_GetItem(dtype_codes(), py::getattr(tensor, kDtype).ptr());
    require(bool(code), "the dtypes that its kernels.h states");
    return from_parts(call(tensor, kAddress), code, py::getattr(tensor, kShape));
  }

  static Array from_parts(py::handle address, py::handle dtype, py::handle shape) {
    require(PyTuple_Check(shape.ptr()) && PyTuple_GET_SIZE(shape.ptr()) <= Array::kMaxRank,
            "arrays of at most 5 axes");
    Array array;
    array.address = reinterpret_cast<void*>(number(address.ptr()));
    array.dtype = DType(number(dtype.ptr()));
    array.rank = int(PyTuple_GET_SIZE(shape.ptr()));
    for (int axis = 0; axis < array.rank; ++axis) {
      array.shape[axis] = number(PyTuple_GET_ITEM(shape.ptr(), axis));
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
  py::handle workspace_, first_ = Py_None;
  py::object device_;             // Of the tensors so far.
  std::vector<py::object> kept_;  // Copies and workspaces, of which the kernel has only addresses.
};

}  // namespace gridkit
