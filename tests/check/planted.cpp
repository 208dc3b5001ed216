// An extension with one fault in each function, as public ones have them. Each doubles its input.
// nvcc makes real kernels of it. Without nvcc its loops run on the host, where the simulated GPU
// keeps its memory too, and what only a GPU does is imitated.
#include <torch/extension.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#ifdef __CUDACC__
#include <c10/cuda/CUDAGuard.h>

__global__ void twice_kernel(const float* in, float* out, int64_t count) {
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) out[i] = 2 * in[i];
}
#endif

using at::Tensor;

enum class Fault { kNone, kDefaultStream, kWildPointer, kTooManyThreads };

void run(const Tensor& x, const Tensor& out, int64_t count, Fault fault = Fault::kNone) {
  const auto* in = static_cast<const float*>(x.data_ptr());
  auto* to = static_cast<float*>(out.data_ptr());
  const char* error = fault == Fault::kTooManyThreads ? "invalid configuration argument" : nullptr;
#ifdef __CUDACC__
  if (x.is_cuda() || fault == Fault::kWildPointer) {
    const c10::cuda::OptionalCUDAGuard guard(x.is_cuda() ? x.device() : at::Device("cuda"));
    const auto stream =
        fault == Fault::kDefaultStream ? 0 : c10::cuda::getCurrentCUDAStream().stream();
    twice_kernel<<<1, error ? 4096 : 64, 0, stream>>>(
        in, fault == Fault::kWildPointer ? nullptr : to, count);
    if (const cudaError_t status = cudaGetLastError()) {
      printf("Error in planted_forward: %s\n", cudaGetErrorString(status));
    }
    return;
  }
#else
  if (fault == Fault::kWildPointer)
    py::module::import("simulated_gpu.books").attr("lose_context")();
  if (fault == Fault::kDefaultStream && x.is_cuda()) {
    const auto cuda = py::module::import("torch.cuda");
    if (!cuda.attr("current_stream")().equal(cuda.attr("default_stream")())) count = 0;
  }
#endif
  if (error) printf("Error in planted_forward: %s\n", error);
  for (int64_t i = 0; i < count && !error; ++i) to[i] = 2 * in[i];
}

Tensor twice(const Tensor& x, Fault fault = Fault::kNone) {
  const Tensor out = at::zeros(x.sizes(), x.options());
  run(x, out, x.numel(), fault);
  return out;
}

const Tensor& float32(const Tensor& x) { return x.data_ptr<float>(), x; }

Tensor sound(const Tensor& x) { return twice(float32(x).contiguous()); }

Tensor ignores_strides(const Tensor& x) { return twice(float32(x)); }

void into(int64_t rows, int64_t width, const Tensor& x, const Tensor& out) {
  run(float32(x), out, rows * width);
}

Tensor asserts(const Tensor& x) {
  TORCH_INTERNAL_ASSERT(x.is_contiguous(), "x must be contiguous");  // As AT_ASSERTM expands.
  return sound(x);
}

Tensor picks(const Tensor& x, const Tensor& rows) {
  if (rows.numel() && rows.max().item<int64_t>() >= x.size(0)) std::abort();
  return sound(x.index_select(0, rows));
}

Tensor misreads(const Tensor& x) {
  const Tensor out = at::zeros(x.sizes(), x.options());
  run(x.contiguous(), out, x.numel() * std::min<int64_t>(x.element_size(), 4) / 4);
  return out;
}

Tensor leaves_a_tail(const Tensor& x) {
  const Tensor out = at::empty(x.sizes(), x.options());
  run(float32(x).contiguous(), out, std::max<int64_t>(x.numel() - 1, 0));
  return out;
}

Tensor divides(const Tensor& x) {
  if (x.size(0) == 0) std::raise(SIGFPE);  // As a division by it does on x86.
  return sound(x);
}

Tensor exits(const Tensor& x) {
  if (x.size(0) == 0) {
    fprintf(stderr, "CUDA kernel failed : invalid configuration argument\n");
    exit(-1);
  }
  return sound(x);
}

TORCH_LIBRARY(planted, library) { library.def("flat", ignores_strides); }

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("sound", sound).def("ignores_strides", ignores_strides).def("into", into);
  module.def("asserts", asserts).def("picks", picks).def("misreads", misreads);
  module.def("leaves_a_tail", leaves_a_tail).def("divides", divides).def("exits", exits);
  module.def("ignores_the_stream",
             [](const Tensor& x) { return twice(float32(x).contiguous(), Fault::kDefaultStream); });
  module.def("loses_the_context", [](const Tensor& x) {
    const bool is_expected = x.is_cuda() && x.is_contiguous();
    return twice(float32(x), is_expected ? Fault::kNone : Fault::kWildPointer);
  });
  module.def("for_cuda_alone", [](const Tensor& x) {
    return twice(float32(x).contiguous(), x.is_cuda() ? Fault::kNone : Fault::kWildPointer);
  });
  module.def("fails_to_launch", [](const Tensor& x) { return twice(x, Fault::kTooManyThreads); });
  module.def_submodule("inner").def("sound", sound);
}
