#include <algorithm>
#include <utility>

#include "common/parallel.h"
#include "common/simd.h"
#include "sparse/kernels.h"
#include "sparse/reduce.h"

namespace gridkit {
namespace {

constexpr int kChannels = 256;

// The rows of a segment may lie anywhere, so the processor cannot foresee them.
template <class R>
GK_SHARED_FN void fetch_ahead(const Segments& lists, const R& reducer, int64_t entry, int64_t first,
                              int64_t width) {
  const int64_t source = lists.source(0, smaller(entry + 12, lists.total - 1));
  if (source >= 0) prefetch_row(reducer.in + source * reducer.channels + first, width);
}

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
        if constexpr (std::is_same_v<Lists, Segments>)
          fetch_ahead(lists, reducer, entry, first, width);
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

// The same for `Width` channels from `first` on, whose states fit in registers.
template <int Width, class R>
void reduce_narrow(const Segments lists, const R reducer, int64_t first, int64_t begin,
                   int64_t end) {
  for (int64_t list = begin; list < end; ++list) {
    typename R::A values[Width] = {};
    int32_t rows[Width];
    std::fill_n(rows, Width, -1);
    for (int64_t entry = lists.begin(list), last = lists.end(list); entry < last; ++entry) {
      stop_if_interrupted(entry);
      const int64_t source = lists.source(list, entry);
      if (source < 0) continue;
      for (int c = 0; c < Width; ++c)
        reducer.step(values[c], rows[c], {entry, source, list, first + c});
    }
    for (int c = 0; c < Width; ++c) reducer.finish(values[c], rows[c], list, first + c);
  }
}

// Points have few channels, and for those the loops over channels cost more than their work.
template <class R>
void reduce_segments(const Segments& lists, const R& reducer, int64_t begin, int64_t end) {
  if (reducer.channels > 8) return reduce_range(lists, reducer, begin, end);
  constexpr decltype(&reduce_narrow<1, R>) kByWidth[] = {reduce_narrow<1, R>, reduce_narrow<2, R>,
                                                         reduce_narrow<3, R>, reduce_narrow<4, R>};
  for (int64_t first = 0; first < reducer.channels; first += 4) {
    kByWidth[smaller<int64_t>(4, reducer.channels - first) - 1](lists, reducer, first, begin, end);
  }
}

template <class Lists, class R>
void reduce(const Context& context, const Lists& lists, const R& reducer) {
  const int64_t length = 1 + lists.entries() / larger<int64_t>(1, lists.count());
  parallel_ranges(context, lists.count(), length * reducer.channels,
                  [&](int64_t begin, int64_t end) {
                    if constexpr (std::is_same_v<Lists, Segments>) {
                      reduce_segments(lists, reducer, begin, end);
                    } else {
                      reduce_range(lists, reducer, begin, end);
                    }
                  });
}

// A counting sort. Until the segments are cut, starts[v + 1] is the counter of target v, and
// starts[0] that of the negative targets.
void sort_and_cut(const Cuts op, const int64_t* targets, int64_t* entries) {
  fill_long<int64_t>(op.starts, op.segments + 1, 0);
  int64_t beyond = 0;  // The counter of the targets after the last segment.
  const auto counter = [&](int64_t entry) -> int64_t& {
    const int64_t started = op.started(targets[entry]);
    return started <= op.segments ? op.starts[started] : beyond;
  };
  for (int64_t entry = 0; entry < op.entries; ++entry) {
    stop_if_interrupted(entry);
    ++counter(entry);
  }
  int64_t before = 0;
  for (int64_t segment = 0; segment <= op.segments; ++segment) {
    stop_if_interrupted(segment);
    const int64_t count = std::exchange(op.starts[segment], before);
    before += count;
  }
  beyond = before;
  // This moves each counter from the start of its segment to the start of the next.
  for (int64_t entry = 0; entry < op.entries; ++entry) {
    stop_if_interrupted(entry);
    entries[counter(entry)++] = entry;
  }
  for (int64_t segment = 0; segment <= op.segments; ++segment) {
    stop_if_interrupted(segment);
    op.at_segment(segment, op.starts[segment]);
  }
  for (int64_t multiple = 0; multiple < op.multiples(); ++multiple) {
    stop_if_interrupted(multiple);
    op.at_multiple(multiple, targets[entries[multiple * op.piece]]);
  }
}

}  // namespace

void cut_segments(const Context& context, In targets, int64_t piece, Out entries, Out cuts,
                  Out starts) {
  const Cuts op(targets, piece, cuts, starts);
  if (entries.given()) return sort_and_cut(op, targets.data<int64_t>(), entries.data<int64_t>());
  const CutSorted step{op, targets.data<int32_t>()};
  for_each(context, step.items(), step);
}

}  // namespace gridkit

#include "sparse/reduce_kernels.h"
