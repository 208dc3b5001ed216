#include <ATen/Dispatch.h>

#define DISPATCH_REAL(TYPE, NAME, ...)                                        \
  [&] {                                                                       \
    switch (TYPE) {                                                           \
      AT_PRIVATE_CASE_TYPE(at::ScalarType::Float, float, __VA_ARGS__)         \
      AT_PRIVATE_CASE_TYPE(NAME, at::ScalarType::Double, double, __VA_ARGS__) \
      default: AT_ERROR(NAME, " takes float and double");                     \
    }                                                                         \
  }()

size_t real_width(at::ScalarType type) {
  return DISPATCH_REAL(type, "width", [&] { return sizeof(scalar_t); });
}
