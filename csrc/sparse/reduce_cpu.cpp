#include <algorithm>

#include "common/parallel.h"
#include "sparse/reduce.h"

namespace gridkit {
namespace {

constexpr int kChannels = 256;

template <class Lists, class R>
void reduce_range(const Lists lists, const R reducer, int64_t begin, int64_t end) {
  alignas(64) typename R::A values[kChannels];
  alignas(64) int32_t rows[kChannels];
  for (int64_t list = begin; list < end; ++list) {
    const int64_t target = lists.target(list), last = lists.end(list);
    for (int64_t first = 0; first < reducer.channels; first += kChannels) {
      const int64_t width = smaller<int64_t>(kChannels, reducer.channels - first);
      std::fill_n(values, width, 0);
      std::fill_n(rows, width, -1);
      for (int64_t entry = lists.begin(list); entry < last; ++entry) {
        stop_if_interrupted(entry);
        const int64_t source = lists.source(list, entry);
        if (source < 0) continue;
        GK_INDEPENDENT
        for (int64_t c = 0; c < width; ++c) {
          reducer.step(values[c], rows[c], {entry, source, target, first + c});
        }
      }
      GK_INDEPENDENT
      for (int64_t c = 0; c < width; ++c) reducer.finish(values[c], rows[c], target, first + c);
    }
  }
}

template <class Lists, class R>
void reduce(const Context& context, const Lists& lists, const R& reducer) {
  const int64_t length = 1 + lists.entries() / larger<int64_t>(1, lists.count());
  parallel_ranges(context, lists.count(), length * reducer.channels,
                  [&](int64_t begin, int64_t end) { reduce_range(lists, reducer, begin, end); });
}

}  // namespace
}  // namespace gridkit

#include "sparse/reduce_kernels.h"
