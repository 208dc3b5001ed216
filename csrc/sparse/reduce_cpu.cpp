#include <algorithm>
#include <utility>

#include "common/pages.h"
#include "common/parallel.h"
#include "common/simd.h"
#include "sparse/kernels.h"
#include "sparse/reduce.h"

namespace gridkit {
namespace {

constexpr int kChannels = 256;

// The states of `width` channels from `first` on. Up to 4 are `Fixed`, and then stay in registers.
template <int Fixed, class R, class T = typename R::Element, class A = typename R::A>
struct RowReduction {
  const R& reducer;
  int64_t first, any_width, target;
  A values[Fixed ? Fixed : kChannels];
  int32_t rows[Fixed ? Fixed : kChannels];

  GK_SHARED_FN RowReduction(const R& reducer, int64_t first, int64_t target)
      : reducer(reducer),
        first(first),
        any_width(smaller<int64_t>(kChannels, reducer.channels - first)),
        target(target) {
    std::fill_n(values, width(), 0);
    if constexpr (R::kHasWinners) std::fill_n(rows, width(), -1);
  }

  GK_SHARED_FN int64_t width() const { return Fixed ? Fixed : any_width; }
  GK_SHARED_FN const T* input(Term term) const {
    return reducer.in + term.source * reducer.channels + first;
  }

  GK_SHARED_FN void add(Term term) {
    const T* in = input(term);
    const auto* others = reducer.others(term);
    const Wide<T> weight = reducer.weight(term);
    GK_INDEPENDENT
    for (int64_t c = 0; c < width(); ++c) {
      const auto other = R::kReadsOthers ? others[first + c] : typename R::Other{};
      reducer.add(values[c], rows[c],
                  {widen(in[c]), weight, other, int32_t(term.source), int32_t(target)});
    }
  }

  GK_SHARED_FN void merge(const Segments<A>& lists, int64_t place) {
    GK_INDEPENDENT
    for (int64_t c = 0; c < width(); ++c) {
      const int64_t at = place + first + c;
      R::merge(values[c], rows[c], lists.values[at], R::kHasWinners ? lists.rows[at] : 0);
    }
  }

  GK_SHARED_FN void leave(const Segments<A>& lists, int64_t place) const {
    for (int64_t c = 0; c < width(); ++c) {
      lists.values[place + first + c] = values[c];
      if constexpr (R::kHasWinners) lists.rows[place + first + c] = rows[c];
    }
  }

  GK_SHARED_FN void finish(int64_t divisor) {
    for (int64_t c = 0; divisor != 1 && c < width(); ++c) values[c] /= A(divisor);
    const int64_t at = target * reducer.channels + first;
    if constexpr (R::kHasWinners) {
      for (int64_t c = 0; c < width(); ++c) reducer.winners[at + c] = rows[c];
    }
    sizeof(T) > 2 || reducer.out.is_wide ? write(reducer.out.as_wide() + at)
                                         : write(reducer.out.as_narrow() + at);
  }

  template <class U>
  GK_SHARED_FN void write(U* to) const {
    GK_INDEPENDENT
    for (int64_t c = 0; c < width(); ++c) to[c] = narrow<U>(reducer.result(values[c], first + c));
  }
};

template <int Fixed, class Lists, class R>
GK_SHARED_FN void reduce_list(const Lists& lists, const R& reducer, int64_t list, int64_t first) {
  RowReduction<Fixed, R> own(reducer, first, lists.target(list));
  const auto add_entries = [&](Span entries) __attribute__((always_inline)) {
    for (int64_t at = entries.begin; at < entries.end; ++at) {
      stop_if_interrupted(at);
      // But for a window's, the rows may lie anywhere, so the processor cannot foresee them.
      if constexpr (!Fixed && !std::is_same_v<Lists, Windows>) {
        const Term later = lists.term(list, smaller(at + 12, lists.entries() - 1));
        if (later.source >= 0) prefetch_row(own.input(later), own.width());
      }
      if (const Term term = lists.term(list, at); term.source >= 0) own.add(term);
    }
  };
  const Span span = lists.span(list);
  if constexpr (kHasPieces<Lists>) {
    lists.walk(span, add_entries, [&](int64_t place, int64_t count) __attribute__((always_inline)) {
      for (int64_t piece = 0; piece < count; ++piece)
        own.merge(lists, place + piece * lists.channels);
    });
    if (lists.of_pieces) {
      if (span.begin < span.end) own.leave(lists, lists.place(lists.levels + 1, list));
      return;
    }
  } else {
    add_entries(span);
  }
  own.finish(lists.divisor(list, span));
}

template <class Lists, class R>
void reduce_wide(const Lists lists, const R reducer, int64_t begin, int64_t end) {
  for (int64_t list = begin; list < end; ++list) {
    for (int64_t first = 0; first < reducer.channels; first += kChannels) {
      reduce_list<0>(lists, reducer, list, first);
    }
  }
}

template <int Fixed, class Lists, class R>
void reduce_narrow(const Lists lists, const R reducer, int64_t first, int64_t begin, int64_t end) {
  for (int64_t list = begin; list < end; ++list) reduce_list<Fixed>(lists, reducer, list, first);
}

// Points have few channels, and for those the loops over channels cost more than their work.
template <class Lists, class R>
void reduce_range(const Lists& lists, const R& reducer, int64_t begin, int64_t end) {
  if constexpr (kHasPieces<Lists>) {
    for (int64_t list = begin; lists.sizes && !lists.of_pieces && list < end; ++list) {
      lists.sizes[list] = lists.divisor(list, lists.span(list));
    }
  }
  if constexpr (!std::is_same_v<Lists, Windows> && std::is_same_v<typename R::Element, float>) {
    constexpr decltype(&reduce_narrow<1, Lists, R>) kByWidth[] = {
        reduce_narrow<1, Lists, R>, reduce_narrow<2, Lists, R>, reduce_narrow<3, Lists, R>,
        reduce_narrow<4, Lists, R>};
    for (int64_t first = 0; reducer.channels <= 8 && first < reducer.channels; first += 4) {
      kByWidth[smaller<int64_t>(4, reducer.channels - first) - 1](lists, reducer, first, begin,
                                                                  end);
    }
    if (reducer.channels <= 8) return;
  }
  reduce_wide(lists, reducer, begin, end);
}

template <class Lists, class R>
void reduce(const Context& context, const Lists& lists, const R& reducer) {
  fresh(reducer.out.as_wide(), reducer.size), fresh(reducer.out.as_narrow(), reducer.size);
  if constexpr (R::kHasWinners) fresh(reducer.winners, reducer.size);
  const int64_t length = 1 + lists.entries() / larger<int64_t>(1, lists.count());
  parallel_ranges(context, lists.count(), length * reducer.channels,
                  [&](int64_t begin, int64_t end) { reduce_range(lists, reducer, begin, end); });
}

// Completes a grouping, by counting.
class Grouper {
 public:
  Grouper(const Context&, Workspace& workspace, Grouping& grouping) : grouping_(grouping) {
    if (grouping.targets == nullptr) return;
    workspace.reserve(entries_, grouping.total);
    workspace.reserve(starts_, grouping.segments + 2);
  }

  void group(const Context&) {
    const Grouping of = grouping_;
    if (of.targets == nullptr) return;
    fill_long<int64_t>(starts_, of.segments + 2, 0);
    int64_t* const counters = starts_ + 1;
    for (int64_t entry = 0; entry < of.total; ++entry) {
      stop_if_interrupted(entry);
      ++counters[of.segment_of(entry)];
    }
    for (int64_t segment = 0, before = 0; segment <= of.segments; ++segment) {
      stop_if_interrupted(segment);
      before += std::exchange(counters[segment], before);
    }
    // This moves each counter from the start of its segment to the start of the next.
    for (int64_t entry = 0; entry < of.total; ++entry) {
      stop_if_interrupted(entry);
      entries_[counters[of.segment_of(entry)]++] = int32_t(entry);
    }
    grouping_.starts = starts_, grouping_.entries = entries_;
  }

 private:
  Grouping& grouping_;
  int32_t* entries_ = nullptr;
  int64_t* starts_ = nullptr;
};

}  // namespace
}  // namespace gridkit

#include "sparse/reduce_kernels.h"
