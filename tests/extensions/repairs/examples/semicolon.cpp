#include <c10/util/Exception.h>

#define CHECK_POSITIVE(x) AT_ASSERTM(x > 0, #x " must be positive")

// clang-format off
int area(int width, int height) {
  CHECK_POSITIVE(width)
  AT_ASSERTM(height > 0, "height must be positive")
  return width * height;
}
// clang-format on
