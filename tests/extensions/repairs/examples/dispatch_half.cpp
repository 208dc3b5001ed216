#include <ATen/Dispatch.h>

size_t any_width(at::ScalarType type) {
  return AT_DISPATCH_ALL_TYPES_AND_HALF(type, "width", [&] { return sizeof(scalar_t); });
}
