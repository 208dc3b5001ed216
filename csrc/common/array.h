// What a kernel receives from Python: contiguous arrays and the place to run.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/scalar.h"

namespace gridkit {

// The order is that of DTYPES in gridkit/build/loader.py.
enum class DType { float32, float64, float16, bfloat16, int32, int64, uint8 };

template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, float>) return DType::float32;
  if constexpr (std::is_same_v<T, double>) return DType::float64;
  if constexpr (std::is_same_v<T, Half>) return DType::float16;
  if constexpr (std::is_same_v<T, BFloat16>) return DType::bfloat16;
  if constexpr (std::is_same_v<T, int32_t>) return DType::int32;
  if constexpr (std::is_same_v<T, int64_t>) return DType::int64;
  return DType::uint8;
}

// Python gets a KernelArgumentError, to which `launch` adds the kernel's name and what it was
// given. This is not inlined, as a copy for each of hundreds of checks would slow the build.
[[noreturn]] __attribute__((noinline)) inline void refuse(const char* expected) {
  throw std::invalid_argument(std::string("expected ") + expected);
}

inline void require(bool holds, const char* expected) {
  if (!holds) refuse(expected);
}

// Whether 0 <= index < count, in one comparison.
template <class I>
GK_SHARED_FN bool is_index(I index, I count) {
  return std::make_unsigned_t<I>(index) < std::make_unsigned_t<I>(count);
}

// For `Array::has_shape`: an axis of any size.
constexpr int64_t kAny = -1;

// Python's None arrives as an Array of rank -1, whose pointer is null in every type.
struct Array {
  static constexpr int kMaxRank = 5;

  void* address = nullptr;
  DType dtype = DType::uint8;
  int rank = -1;
  int64_t shape[kMaxRank] = {};

  bool given() const { return rank >= 0; }

  int64_t size() const {
    int64_t total = given();
    for (int axis = 0; axis < rank; ++axis) total *= shape[axis];
    return total;
  }

  bool has_shape(std::initializer_list<int64_t> sizes) const {
    bool same = rank == int(sizes.size());
    for (int axis = 0; same && axis < rank; ++axis) {
      const int64_t size = sizes.begin()[axis];
      same = size == kAny || size == shape[axis];
    }
    return same;
  }

  template <class T>
  T* data() const {
    require(!given() || dtype == dtype_of<T>(), "the dtypes that its kernels.h states");
    return static_cast<T*>(address);
  }
};

using In = const Array&;
using Out = const Array&;
// Lists from Python, in the host's memory. None arrives as empty Ints.
using Ints = const std::vector<int32_t>&;
using Reals = const std::vector<double>&;

// An optional array in T or in its wide type.
template <class T>
struct FloatArray {
  void* address;
  bool is_wide;

  explicit FloatArray(In values)
      : address(values.address), is_wide(values.dtype == dtype_of<Wide<T>>()) {
    require(!values.given() || is_wide || values.dtype == dtype_of<T>(),
            "the features' dtype or its wide one");
  }

  // One of these two is null.
  GK_SHARED_FN Wide<T>* as_wide() const {
    return is_wide ? static_cast<Wide<T>*>(address) : nullptr;
  }
  GK_SHARED_FN T* as_narrow() const { return is_wide ? nullptr : static_cast<T*>(address); }

  GK_SHARED_FN Wide<T> at(int64_t index, Wide<T> otherwise) const {
    if (address == nullptr) return otherwise;
    return is_wide ? as_wide()[index] : widen(as_narrow()[index]);
  }

  GK_SHARED_FN void set(int64_t index, Wide<T> value) const {
    if (address == nullptr) return;
    if (is_wide) {
      as_wide()[index] = value;
    } else {
      as_narrow()[index] = narrow<T>(value);
    }
  }
};

// Gives memory on the kernel's device, which is the kernel's until its work there is done.
struct Allocator {
  virtual void* allocate(int64_t bytes) = 0;
};

struct Context {
  int device = 0;
  void* stream = nullptr;
  int threads = 1;
  Allocator* allocator = nullptr;  // Use it through a Workspace.
};

// Declares a kernel: a function of the context and of these parameters. bindings.cpp defines the
// macro in its own way, so that the same line also offers the kernel to Python.
#ifndef GK_KERNEL
#define GK_KERNEL(name, ...) void name(const Context& context, __VA_ARGS__)
#endif

struct CudaError : std::runtime_error {
  CudaError(int code, const std::string& message) : std::runtime_error(message), code(code) {}
  int code;
};

// Calls body with a zero of the array's floating type.
template <class Body>
void with_float_type(const Array& array, Body body) {
  switch (array.dtype) {
    case DType::float32: return body(float{});
    case DType::float64: return body(double{});
    case DType::float16: return body(Half{});
    case DType::bfloat16: return body(BFloat16{});
    default: refuse("floats in place of integers");
  }
}

// The same, for an array that is float32 or float64.
template <class Body>
void with_wide_type(const Array& array, Body body) {
  array.dtype == DType::float64 ? body(double{}) : body(float{});
}

// The same, for one that is int32 or int64.
template <class Body>
void with_integer_type(const Array& array, Body body) {
  array.dtype == DType::int64 ? body(int64_t{}) : body(int32_t{});
}

}  // namespace gridkit
