// How the pairs of a weight gradient are divided among a GPU's blocks.
#pragma once

#include "sparse/pairs.h"
#include "sparse/pipeline.h"

namespace gridkit {

// Each offset has one share, and `extra` more go to the offsets in proportion to their pairs.
struct Shares {
  PairLists lists;
  int extra;

  GK_SHARED_FN int64_t count() const { return int64_t(lists.offsets) + extra; }

  // One of `count` shares of an offset. It takes every count-th step through the offset's list, so
  // all blocks move through the cloud together, and meet in the cache.
  struct One {
    int offset, index, count, pairs;

    __device__ int steps(int pairs_each) const {
      const int all = int((pairs + pairs_each - 1u) / pairs_each);
      return index < all ? (all - index - 1) / count + 1 : 0;
    }
  };

  struct Range {
    int first, count;
  };

  // Whatever the heads hold, these shares exist.
  __device__ Range of(int offset) const {
    const PairLists::Head head = lists.head(offset);
    const int first = offset + extra_before(head.before, head.total);
    return {first, larger(1, offset + 1 + extra_before(head.through, head.total) - first)};
  }

  // All lanes call this, and all get the same answer.
  __device__ One find(int share) const {
    int offset = extra > 0 ? 0 : share;
    for (int first = 1; extra > 0 && first < lists.offsets; first += kWarpSize) {
      const int other = first + lane_index();
      offset += count_bits(ballot(other < lists.offsets && of(other).first <= share));
    }
    const Range range = of(offset);
    const int pairs = smaller(larger(lists.head(offset).pairs, 0), int(lists.capacity));
    return {offset, larger(0, share - range.first), range.count, pairs};
  }

 private:
  __device__ int extra_before(int runs, int total) const {
    return total > 0 ? int(int64_t(extra) * smaller(larger(runs, 0), total) / total) : 0;
  }
};

template <class T>
struct Gradient {
  Shares shares;
  Channels channels;
  ChunkedRows<T> features, gradients;
  int32_t sources, targets;  // The rows of those two.
  // Each share leaves its sums in one of these two, whichever is not null. They are the output
  // itself if there are no extra shares.
  Wide<T>* wide;
  T* narrow;
  int stages = 0;

  GK_SHARED_FN int64_t weights_of_an_offset() const { return channels.in * channels.all_out(); }
};

}  // namespace gridkit
