#include <c10/util/Exception.h>

void check_index(int index) {
  AT_CHECK(index >= 0, "expected a positive index, found ", index);
  if (index == 0) AT_WARN("the index is 0");
  if (index > 9) AT_INDEX_ERROR("index ", index, " is out of range");
}
