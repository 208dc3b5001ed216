// A CUDA back end for torch in host memory. Even torch's CPU build has the CUDA dispatch key, its
// autocast rules and its autograd threads, so tensors on it are plain tensors on cuda:N.
//
// The parts are headers, so that torch's own headers are compiled only once.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/library.h>

#include "operators.h"

namespace py = pybind11;
using namespace simulated;

namespace {

// torch keeps the first hooks that it finds, so this has to come before torch._C starts.
void install() {
  at::CUDAHooksRegistry()->Register(
      "CUDAHooks", [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); },
      c10::REGISTRY_PREFERRED);
  c10::impl::device_guard_impl_registry[size_t(c10::kCUDA)].store(new Guard);
  c10::SetAllocator(c10::kCUDA, device_allocator, 200);
}

void implement(const std::map<std::string, bool>& strict_by_name) {
  // A CUDA build of torch warns for each of its kernels that is replaced.
  struct Silence : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  auto* library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const auto& [name, strict] : strict_by_name) {
    using torch::CppFunction;
    library->impl(name.c_str(), strict ? CppFunction::makeFromBoxedFunction<cuda_kernel<true>>()
                                       : CppFunction::makeFromBoxedFunction<cuda_kernel<false>>());
  }
}

// Python names a stream by its device's index and its id.
using StreamName = std::pair<int, c10::StreamId>;

Stream stream_of(StreamName name) { return Stream(Stream::UNSAFE, gpu(name.first), name.second); }

Timeline& timeline() { return Timeline::get(); }

void bind_devices(py::module_& module) {
  module.def("device_count", device_count);
  module.def("current_device", [] { return int(current_index); });
  module.def("set_device", [](int index) { Guard().setDevice(gpu(index)); });
  module.def("set_default_generator", [](int index, uintptr_t address) {
    auto* generator = reinterpret_cast<c10::GeneratorImpl*>(address);
    default_generators[index] =
        at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
  });
}

void bind_streams(py::module_& module) {
  module.def("current_stream", [](int index) { return current_stream(gpu(index)).id(); });
  module.def("new_stream", [] { return new_stream(current_gpu()).id(); });
  module.def("set_stream", [](StreamName name) { Guard().exchangeStream(stream_of(name)); });
  module.def("synchronize", [] { Guard().synchronizeDevice(current_index); });
  module.def("awaited", [](StreamName stream, StreamName other) {
    return timeline().awaited(stream_of(stream), stream_of(other));
  });
  module.def("waits", [] { return timeline().waits.load(); });
  module.def("operators", [] { return timeline().operators.load(); });
  module.def("debug_mode", [] { return timeline().debug_mode.load(); });
  module.def("set_debug_mode", [](int mode) { timeline().debug_mode = mode; });

  // Work that is done outside torch. If it is being captured, the graph keeps `replay`.
  module.def("queue", [](std::function<void()> replay) {
    if (Graph* graph = timeline().queue(current_stream(current_gpu()))) graph->add(replay);
  });
  module.def("is_capturing", [] { return timeline().is_capturing(current_stream(current_gpu())); });
  module.def("end_capture", [] { timeline().end_capture(); });
  py::class_<Graph>(module, "Graph")
      .def(py::init())
      .def("replay", &Graph::replay)
      .def("begin_capture",
           [](Graph& graph) { timeline().begin_capture(&graph, current_stream(current_gpu())); });
}

// Refers to a block without keeping it alive.
struct BlockView {
  std::weak_ptr<Block> block;
  int device;
  std::set<c10::StreamId> kept_for;
};

void bind_memory(py::module_& module) {
  py::class_<BlockView>(module, "Block")
      .def_readonly("device", &BlockView::device)
      .def_readonly("kept_for", &BlockView::kept_for)
      .def_property_readonly("freed", [](const BlockView& view) { return view.block.expired(); });
  module.def("block_at", [](uintptr_t address) -> std::optional<BlockView> {
    const auto block = Memory::get().find(reinterpret_cast<void*>(address));
    if (!block || block->device.is_cpu()) return std::nullopt;
    return BlockView{block, block->device.index(), block->kept_for};
  });
  module.def("bytes_held", [](int index) { return Memory::get().usage(gpu(index)).held; });
  module.def("peak_bytes", [](int index) { return Memory::get().usage(gpu(index)).peak; });
  module.def("reset_peak", [](int index) { Memory::get().reset_peak(gpu(index)); });
}

}  // namespace

PYBIND11_MODULE(backend, module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const c10::Error& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
    }
  });
  module.def("install", install);
  module.def("implement", implement);
  bind_devices(module);
  bind_streams(module);
  bind_memory(module);
}
