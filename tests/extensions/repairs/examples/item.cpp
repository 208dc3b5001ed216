#include <ATen/core/Tensor.h>

float first_value(const at::Tensor& x) { return x[0].toCFloat(); }
int64_t first_label(const at::Tensor& x) { return x[0].toCLong(); }
