// Dividing a map's pairs evenly among the weight gradient's blocks, and listing a block's own.
// See "The CUDA weight gradient" in docs/kernels.md.
#pragma once

#include "sparse/pipeline.h"

namespace gridkit {

// Each offset's columns are cut into stretches, which are numbered through all offsets.
struct Stretches {
  static constexpr int kColumns = 1024;

  int of_an_offset, total;
  int32_t* pairs;  // How many each has. Null if they are not counted.

  Stretches(const Map& map, int32_t* pairs)
      : of_an_offset(int(larger<int64_t>(1, ceil_div(map.columns, kColumns)))), pairs(pairs) {
    require(int64_t(of_an_offset) * map.offsets <= 1 << 30, "a table of at most 2^40 entries");
    total = of_an_offset * map.offsets;
  }

  __device__ int offset(int stretch) const { return stretch / of_an_offset; }
  __device__ int64_t column(int stretch) const {
    return int64_t(stretch % of_an_offset) * kColumns;
  }
  __device__ int most_pairs(int stretch) const { return pairs ? pairs[stretch] : kColumns; }

  // Looking through a stretch takes about as long as multiplying this many pairs.
  static constexpr int kListingWork = 128;
  __device__ int work(int stretch) const {
    return pairs[stretch] ? pairs[stretch] + kListingWork : 0;
  }
};

// The place before one of a stretch's pairs.
struct Place {
  int stretch, pair;
};

// Consecutive pairs.
struct Share {
  Place next, end;
};

// Shared memory for finding a block's share.
class ShareSearch {
 public:
  // All threads call it, and all get the same answer.
  __device__ __forceinline__ Share find(const Stretches& stretches, int share, int shares) {
    const int each = (stretches.total + kTileThreads - 1) / kTileThreads;
    const int first = smaller<int>(threadIdx.x * each, stretches.total);
    int64_t own = 0;
    for (int s = first; s < smaller(first + each, stretches.total); ++s) own += stretches.work(s);
    // Work that no thread has lies past the end.
    if (threadIdx.x < 2) ends_[threadIdx.x] = {stretches.total - 1, Stretches::kColumns};
    const auto [before, total] = running_sum(own);
#pragma unroll 1
    for (int end = 0; end < 2; ++end) {
      int64_t left = total * (share + end) / shares - before;
      if (!is_index(left, own)) continue;
      int stretch = first;
      for (; left >= stretches.work(stretch); ++stretch) left -= stretches.work(stretch);
      ends_[end] = {stretch, larger(0, int(left) - Stretches::kListingWork)};
    }
    __syncthreads();
    // The first share also takes the offsets without pairs before it, whose sums are zero.
    return {share == 0 ? Place{0, 0} : ends_[0], ends_[1]};
  }

 private:
  struct Sum {
    int64_t before, total;  // Of the earlier threads, and of all.
  };

  __device__ __forceinline__ Sum running_sum(int64_t own) {
    Sum sum{0, own};
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int64_t other = shuffle_xor(sum.total, step);
      if (lane_index() & step) sum.before += other;
      sum.total += other;
    }
    if (lane_index() == 0) of_warps_[threadIdx.x / kWarpSize] = sum.total;
    __syncthreads();
    sum.total = 0;
    for (unsigned warp = 0; warp < kTileWarps; ++warp) {
      if (warp == threadIdx.x / kWarpSize) sum.before += sum.total;
      sum.total += of_warps_[warp];
    }
    return sum;
  }

  int64_t of_warps_[kTileWarps];
  Place ends_[2];
};

// An input row and the output row that reads it.
struct alignas(8) Pair {
  int32_t source, target;
};

// Pairs of one offset in shared memory, in order and without gaps.
class alignas(16) PairList {
 public:
  // The most with which the widest tile fits the 48 KiB that an old GPU gives a block.
  static constexpr int kCapacity = 1664;

  Pair pairs[kCapacity];

  // Takes as many of the share's stretches before `end` as fit. Returns the number of steps of
  // `Step` pairs, the last of which is filled up with pairs of -1.
  template <int Step>
  __device__ __forceinline__ int fill(const Map& map, const Stretches& stretches, Share& share,
                                      int end) {
    static_assert(kCapacity % Step == 0 && Step <= kTileThreads);
    int filled = 0;
    for (Place& next = share.next; next.stretch < end; next = {next.stretch + 1, 0}) {
      const int stop = next.stretch == share.end.stretch ? share.end.pair : Stretches::kColumns;
      const int wanted = smaller(stretches.most_pairs(next.stretch), stop) - next.pair;
      if (filled + wanted > kCapacity) break;
      if (wanted <= 0) continue;
      const int found = append(map, stretches.offset(next.stretch), stretches.column(next.stretch),
                               next.pair, wanted, filled);
      filled += smaller(found - next.pair, wanted);
    }
    const int steps = (filled + Step - 1) / Step, spare = filled + threadIdx.x;
    if (spare < steps * Step) pairs[spare] = {-1, -1};
    return steps;
  }

 private:
  // Writes up to `wanted` of a stretch's pairs, after `skipped` others, to the list's entries
  // from `filled` on. Returns how many the stretch has.
  __device__ __forceinline__ int append(const Map& map, int offset, int64_t column, int skipped,
                                        int wanted, int filled) {
    constexpr int kRounds = Stretches::kColumns / kTileThreads;
    const unsigned warp = threadIdx.x / kWarpSize, lane = lane_index();
    column += warp * kRounds * kWarpSize + lane;
    int32_t own_sources[kRounds], own_targets[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const bool exists = column + round * kWarpSize < map.columns;
      own_sources[round] = exists ? map.source(offset, column + round * kWarpSize) : -1;
      own_targets[round] = exists ? map.target(column + round * kWarpSize) : -1;
    }
    int count = 0;
#pragma unroll
    for (const int32_t source : own_sources) count += count_bits(ballot(source >= 0));
    if (lane == 0) of_warps_[warp] = count;
    __syncthreads();
    int before = -skipped, total = 0;
    for (unsigned other = 0; other < kTileWarps; ++other) {
      if (other == warp) before += total;
      total += of_warps_[other];
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const uint32_t present = ballot(own_sources[round] >= 0);
      const int place = before + count_bits(present & ((1u << lane) - 1));
      if (own_sources[round] >= 0 && is_index(place, wanted)) {
        pairs[filled + place] = {own_sources[round], own_targets[round]};
      }
      before += count_bits(present);
    }
    __syncthreads();
    return total;
  }

  int32_t of_warps_[kTileWarps];
};

}  // namespace gridkit
