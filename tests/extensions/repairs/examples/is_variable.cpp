#include <ATen/core/Tensor.h>

bool is_tracked(const at::Tensor& x) { return x.is_variable() && x.requires_grad(); }
