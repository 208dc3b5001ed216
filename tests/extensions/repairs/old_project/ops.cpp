// Operators as they were written for torch 1.0.
#include <ATen/Dispatch.h>
#include <Python.h>
#include <TH/TH.h>
#include <torch/library.h>

extern THCState* state;

at::Tensor softclip(const at::Tensor& x) {
  AT_CHECK(x.dim() == 1, "expected 1 axis, found ", x.dim());
  at::Tensor y = x.clone();
  AT_DISPATCH_FLOATING_TYPES(x.type(), "softclip", [&] {
    scalar_t* values = y.data<scalar_t>();
    for (int64_t i = 0; i < y.numel(); ++i) values[i] /= 1 + std::abs(values[i]);
  });
  return y;
}

// c = 2 op(a) op(b) + beta c. Each matrix is column-major, and may be part of a larger one.
void gemm(const at::Tensor& a, bool flip_a, const at::Tensor& b, bool flip_b, double beta,
          const at::Tensor& c) {
  CHECK_EQ(a.size(!flip_a), b.size(flip_b));
  THFloatBlas_gemm(flip_a ? 't' : 'n', flip_b ? 't' : 'n', c.size(0), c.size(1), b.size(flip_b), 2,
                   a.data<float>(), a.stride(1), b.data<float>(), b.stride(1), beta,
                   c.data<float>(), c.stride(1));
}

// y = 2 op(a) x + 3 y.
void gemv(const at::Tensor& a, bool flip, const at::Tensor& x, const at::Tensor& y) {
  THFloatBlas_gemv(flip ? 't' : 'n', a.size(0), a.size(1), 2, a.data<float>(), a.stride(1),
                   x.data<float>(), x.stride(0), 3, y.data<float>(), y.stride(0));
}

// y += alpha x, and then x . y.
double axpy_dot(double alpha, const at::Tensor& x, const at::Tensor& y) {
  THDoubleBlas_axpy(x.size(0), alpha, x.data<double>(), x.stride(0), y.data<double>(), y.stride(0));
  return THDoubleBlas_dot(x.size(0), x.data<double>(), x.stride(0), y.data<double>(), y.stride(0));
}

int64_t blocks(int64_t count) {
  THArgCheck(count >= 0, 1, "found a count of %d", static_cast<int>(count));
  THAssert(state != nullptr);
  return THCCeilDiv(count, int64_t(64));
}

double magnitude(double x) { return abs(x); }

// Whether x is a variable, and how often it was fetched for the question.
std::tuple<bool, int64_t> take_variable(const at::Tensor& x) {
  int64_t taken = 0;
  const auto next = [&] { return ++taken, x; };
  const bool answer = next().is_variable();
  return {answer, taken};
}

TORCH_LIBRARY(old, library) {
  library.def("softclip", softclip).def("gemm", gemm).def("gemv", gemv);
  library.def("axpy_dot", axpy_dot).def("blocks", blocks);
  library.def("magnitude", magnitude).def("take_variable", take_variable);
}

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};
PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
