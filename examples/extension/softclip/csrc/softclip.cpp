#include <ATen/Dispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <Python.h>
#include <torch/library.h>

#include <cmath>

namespace softclip {

at::Tensor forward(const at::Tensor& input) {
  const at::Tensor x = input.contiguous();
  at::Tensor y = at::empty(x.sizes(), x.options());
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "softclip", [&] {
    const scalar_t* in = x.const_data_ptr<scalar_t>();
    scalar_t* out = y.mutable_data_ptr<scalar_t>();
    for (int64_t i = 0; i < x.numel(); ++i) {
      const double value = in[i];
      out[i] = value / (1 + std::abs(value));
    }
  });
  return y;
}

at::Tensor backward(const at::Tensor& gradient, const at::Tensor& input) {
  return gradient.div(input.abs().add(1).square());
}

}  // namespace softclip

TORCH_LIBRARY(softclip, library) {
  library.def("forward(Tensor x) -> Tensor");
  library.def("backward(Tensor gradient, Tensor x) -> Tensor", softclip::backward);
  library.impl("forward", c10::DispatchKey::CPU, softclip::forward);
}

PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1};
  return PyModule_Create(&module);
}
