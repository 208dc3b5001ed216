// Entries in the order of their targets. See "Segments" in docs/kernels.md.
#pragma once

#include "common/array.h"

namespace gridkit {

// Segment v holds the entries whose target is v, in their own order. One more segment at the end
// holds those whose target is out of range.
struct Grouping {
  const int64_t* targets;  // Without them, the first segment holds every entry.
  int64_t total, segments;
  const int32_t* entries = nullptr;
  // The CPU counts, and so has the `starts`. A GPU sorts, and searches its `keys` for them.
  const int64_t* starts = nullptr;
  const uint64_t* keys = nullptr;

  Grouping(In targets, int64_t total, int64_t segments)
      : targets(targets.data<int64_t>()), total(total), segments(segments) {
    require(!targets.given() || targets.has_shape({total}), "a target for each entry");
    require(total <= INT32_MAX && segments >= 0, "fewer than 2^31 entries");
  }

  GK_SHARED_FN int64_t segment_of(int64_t entry) const {
    const int64_t target = targets != nullptr ? targets[entry] : 0;
    return is_index(target, segments) ? target : segments;
  }

  GK_SHARED_FN int64_t entry_at(int64_t position) const {
    return entries != nullptr ? entries[position] : position;
  }

  // The sort descends.
  GK_SHARED_FN uint64_t key_of(int64_t segment) const { return uint64_t(segments - segment); }

  // It is known to lie from `low` to `high`.
  GK_SHARED_FN int64_t start(int64_t segment, int64_t low, int64_t high) const {
    if (starts != nullptr) return starts[segment];
    if (keys == nullptr || segment > segments) return segment == 0 ? 0 : total;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      keys[middle] > key_of(segment) ? low = middle + 1 : high = middle;
    }
    return low;
  }

  GK_SHARED_FN int64_t start(int64_t segment) const { return start(segment, 0, total); }

  // Most segments are short, and their ends are found in a few steps.
  GK_SHARED_FN int64_t end(int64_t segment, int64_t begin) const {
    const int64_t near = smaller(begin + 15, total);
    const bool is_long = keys != nullptr && near < total && keys[near] == key_of(segment);
    return start(segment + 1, begin, is_long ? total : near);
  }
};

}  // namespace gridkit
