#include "common/device.h"
#include "sparse/kernels.h"
#include "sparse/reduce.h"

namespace gridkit {
namespace {

// A thread for each channel of each list.
template <class Lists, class R>
__global__ void reduce_kernel(Lists lists, R reducer) {
  for (int64_t item = first_item(); item < lists.count() * reducer.channels; item += item_step()) {
    const int64_t list = item / reducer.channels, channel = item - list * reducer.channels;
    const int64_t target = lists.target(list), last = lists.end(list);
    typename R::A value = 0;
    int32_t row = -1;
    for (int64_t entry = lists.begin(list); entry < last; ++entry) {
      const int64_t source = lists.source(list, entry);
      if (source >= 0) reducer.step(value, row, {entry, source, target, channel});
    }
    reducer.finish(value, row, target, channel);
  }
}

template <class Lists, class R>
void reduce(const Context& context, const Lists& lists, const R& reducer) {
  launch_over(context, lists.count() * reducer.channels, reduce_kernel<Lists, R>, lists, reducer);
}

}  // namespace

void cut_segments(const Context& context, In targets, int64_t piece, Out entries, Out cuts,
                  Out starts) {
  require(!entries.given(), "sorted targets, as only the CPU sorts them itself");
  const CutSorted step{{targets, piece, cuts, starts}, targets.data<int32_t>()};
  for_each(context, step.items(), step);
}

}  // namespace gridkit

#include "sparse/reduce_kernels.h"
