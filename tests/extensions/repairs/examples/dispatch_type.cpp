#include <ATen/Dispatch.h>
#include <ATen/core/Tensor.h>

size_t width_of(const at::Tensor& x) {
  return AT_DISPATCH_FLOATING_TYPES(x.type(), "width", [&] { return sizeof(scalar_t); });
}

size_t width_with_half(const at::Tensor* x) {
  return AT_DISPATCH_ALL_TYPES_AND(at::kHalf, x->type(), "width", [&] { return sizeof(scalar_t); });
}

size_t width_through_a_variable(const at::Tensor& x) {
  const auto& kind = x.type();
  return AT_DISPATCH_FLOATING_TYPES(kind, "width", [&] { return sizeof(scalar_t); });
}
