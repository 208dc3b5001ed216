#include <ATen/core/Tensor.h>
#include <ATen/ops/linalg_cholesky.h>
#include <ATen/ops/linalg_inv.h>

// As in torch/types.h, which is slow to compile.
namespace torch {
using namespace at;
}

at::Tensor inverse_of(const at::Tensor& x) { return torch::linalg::inv(x); }
at::Tensor upper_factor(const at::Tensor& x) { return at::cholesky(x, true); }
