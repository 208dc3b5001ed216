// Offers the kernels to Python. It is compiled once and linked with each back end's definitions, so
// every binary has the same functions. A new kernel needs no change here.
#include <pybind11/pybind11.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <functional>
#include <sstream>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

// Besides declaring the kernel, each GK_KERNEL of the headers below adds it to `kernel_list`.
#define GK_KERNEL(name, ...)                      \
  void name(const Context& context, __VA_ARGS__); \
  static const bool name##_is_listed = add_kernel(#name, name, #__VA_ARGS__)

#include "arguments.h"
#include "common/interrupt.h"
#include "common/runtime.h"

namespace py = pybind11;

namespace pybind11::detail {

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

using WithoutGil = py::call_guard<py::gil_scoped_release>;

void run_signal_handlers() {
  // Python runs them on the main thread alone, which after a fork is the thread that forked. No
  // other may ask for the GIL here: if Python is exiting, it would be killed inside the kernel.
  if (syscall(SYS_gettid) != getpid()) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

struct Kernel {
  const char* name;
  std::function<void(py::module_&)> bind;
};

std::vector<Kernel> kernel_list;

// "In points, int scale" gives "points" and "scale".
std::vector<py::handle> parameter_names(const char* declarations) {
  std::vector<py::handle> names;
  std::istringstream stream(declarations);
  for (std::string declaration; std::getline(stream, declaration, ',');) {
    names.push_back(gridkit::interned(declaration.substr(declaration.rfind(' ') + 1).c_str()));
  }
  return names;
}

template <class... Parameters>
void run(void (*function)(const gridkit::Context&, Parameters...),
         const std::vector<py::handle>& names, gridkit::Context context, const py::dict& given,
         py::handle workspace) {
  if (given.size() > names.size()) throw py::type_error("expected only the kernel's arguments");
  gridkit::Arguments arguments(given, workspace);
  context.allocator = &arguments;
  auto name = names.begin();
  // Within braces, they are read from left to right.
  const std::tuple<std::decay_t<Parameters>...> values{
      arguments.read<std::decay_t<Parameters>>(*name++)...};
  const gridkit::Watching watching({run_signal_handlers});
  const py::gil_scoped_release without_gil;
  std::apply([&](const auto&... value) { function(context, value...); }, values);
}

// Python passes the context, a dict of the other arguments, and a function that makes workspaces.
template <class... Parameters>
bool add_kernel(const char* name, void (*function)(const gridkit::Context&, Parameters...),
                const char* declarations) {
  const auto bind = [=](py::module_& module) {
    module.def(name,
               [function, names = parameter_names(declarations)](
                   const gridkit::Context& context, const py::dict& given, py::handle workspace) {
                 run(function, names, context, given, workspace);
               });
  };
  kernel_list.push_back({name, bind});
  return true;
}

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
  } catch (const std::invalid_argument& error) {
    const py::object type = py::module_::import("gridkit.errors").attr("KernelArgumentError");
    PyErr_SetString(type.ptr(), error.what());
  }
}

}  // namespace

// After add_kernel, which their declarations call.
#include "grid/kernels.h"
#include "sparse/kernels.h"

PYBIND11_MODULE(kernels, module) {
  using namespace gridkit;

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
  for (const Kernel& kernel : kernel_list) {
    kernel.bind(module);
    names.append(kernel.name);
  }
  module.attr("KERNELS") = py::tuple(names);
}
