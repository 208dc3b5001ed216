#include <c10/macros/Macros.h>

CAFFE2_API int steps(int from);

C10_NODISCARD C10_HOST_CONSTEXPR int rounds(int from) {
  C10_UNUSED int spare = 0;
  switch (from) {
    case 0: C10_FALLTHROUGH;
    default: return 1;
  }
}
