// The list of kernels. It is compiled once and linked with each back end's definitions, so every
// binary has the same functions.
#include <pybind11/pybind11.h>

#include "common/runtime.h"
#include "grid/kernels.h"
#include "sparse/kernels.h"

namespace py = pybind11;

namespace pybind11::detail {

// None, or (address, dtype, shape).
template <>
struct type_caster<gridkit::Array> {
  PYBIND11_TYPE_CASTER(gridkit::Array, const_name("Array"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    const auto fields = source.cast<tuple>();
    const auto shape = fields[2].cast<tuple>();
    if (shape.size() > gridkit::Array::kMaxRank) return false;
    value.address = reinterpret_cast<void*>(fields[0].cast<uintptr_t>());
    value.dtype = gridkit::DType(fields[1].cast<int>());
    value.rank = int(shape.size());
    for (int axis = 0; axis < value.rank; ++axis) value.shape[axis] = shape[axis].cast<int64_t>();
    return true;
  }
};

// (device, stream, threads).
template <>
struct type_caster<gridkit::Context> {
  PYBIND11_TYPE_CASTER(gridkit::Context, const_name("Context"));

  bool load(handle source, bool) {
    const auto fields = source.cast<tuple>();
    value = {fields[0].cast<int>(), reinterpret_cast<void*>(fields[1].cast<uintptr_t>()),
             fields[2].cast<int>()};
    return true;
  }
};

}  // namespace pybind11::detail

namespace {

// The CPU binaries that this processor can run, fastest first.
py::list instruction_sets() {
  py::list names;
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask for.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    names.append("avx512");
  }
  if (avx2) names.append("avx2");
#endif
  names.append("portable");
  return names;
}

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const gridkit::CudaError& error) {
    const py::object type = py::module_::import("gridkit.errors").attr("CudaError");
    PyErr_SetObject(type.ptr(), py::make_tuple(error.what(), error.code).ptr());
  }
}

}  // namespace

PYBIND11_MODULE(kernels, module) {
  using namespace gridkit;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  py::register_local_exception_translator(translate);
  module.attr("BACKEND") = runtime::backend();
  module.def("instruction_sets", instruction_sets);
  module.def("driver_version", runtime::driver_version);
  module.def("allocate", runtime::allocate, WithoutGil());
  module.def("release", runtime::release, WithoutGil());
  module.def("upload", runtime::upload, WithoutGil());
  module.def("download", runtime::download, WithoutGil());

  // The self-test fails for a name in this list that has no case.
  py::list names;
#define GK_KERNEL(name)                  \
  module.def(#name, name, WithoutGil()); \
  names.append(#name)

  GK_KERNEL(gridding_keys);
  GK_KERNEL(gridding_forward);
  GK_KERNEL(gridding_backward);
  GK_KERNEL(reverse_forward);
  GK_KERNEL(reverse_backward);
  GK_KERNEL(sampling_keys);
  GK_KERNEL(sampling_forward);
  GK_KERNEL(sampling_backward);
  GK_KERNEL(splat_keys);
  GK_KERNEL(splat_forward);
  GK_KERNEL(splat_backward);
  GK_KERNEL(nearest_points);
  GK_KERNEL(cell_keys);
  GK_KERNEL(cell_differences);

  GK_KERNEL(quantize);
  GK_KERNEL(reach_sites);
  GK_KERNEL(first_outside);
  GK_KERNEL(first_rows);
  GK_KERNEL(neighbor_table);
  GK_KERNEL(invert_table);
  GK_KERNEL(column_keys);
  GK_KERNEL(mark_present);
  GK_KERNEL(pack_entries);
  GK_KERNEL(reorder_columns);
  GK_KERNEL(conv_forward);
  GK_KERNEL(conv_weight_gradient);
  GK_KERNEL(sum_partials);
  GK_KERNEL(pool_sum);
  GK_KERNEL(pool_max);
  GK_KERNEL(pool_max_backward);
  GK_KERNEL(segment_sum);
  GK_KERNEL(segment_max);

  module.attr("KERNELS") = py::tuple(names);
}
