#include <c10/util/Exception.h>

void check_sizes(int a, int b, int* data) {
  CHECK_EQ(a, b) << "the sizes differ";
  CHECK_NE(a, 0);
  CHECK_LT(a, 9);
  CHECK_LE(a, 8);
  CHECK_GT(a, 0);
  CHECK_GE(a, 1);
  DCHECK_EQ(a, b);
  CHECK_NOTNULL(data);
}
