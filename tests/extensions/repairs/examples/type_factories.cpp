#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

at::Tensor nothing_like(const at::Tensor& x) { return x.type().tensor(); }
at::Tensor ones_for(const at::Tensor& x) { return x.type().ones(x.sizes()); }
at::Tensor zeros_for(const at::Tensor& x) { return at::zeros(x.type(), {2, 3}); }
