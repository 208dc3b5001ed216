// The CPU's layers sort nothing. This is what the self-test compares a GPU's order with.
#include <algorithm>
#include <numeric>

#include "common/sorting.h"

namespace gridkit {

size_t Sorting::scratch_bytes(const Context&) { return 0; }

void Sorting::sort(const Context&) {
  const uint64_t* given = keys();
  int32_t* order = values_[1 - current_];
  std::iota(order, order + count_, 0);
  std::sort(order, order + count_, [given](int32_t a, int32_t b) {
    return given[a] != given[b] ? given[a] > given[b] : a < b;
  });
  for (int32_t at = 0; at < count_; ++at) {
    keys_[1 - current_][at] = given[order[at]];
    order[at] = values()[order[at]];
  }
  current_ = 1 - current_;
}

}  // namespace gridkit
