// What the CUDA convolution kernels share: which tile a block has, and which pairs are in it.
#pragma once

#include "common/device.h"
#include "sparse/conv.h"

namespace gridkit {

// A forward block computes `Rows` columns of the map for `Columns` output channels of one group.
template <int Rows, int Columns>
struct OutputTile {
  int64_t column;
  int group, channel;

  static unsigned count(const Map& map, Channels channels) {
    return unsigned(ceil_div(map.columns, Rows) * channels.groups *
                    ceil_div(channels.out, Columns));
  }

  __device__ explicit OutputTile(Channels channels) {
    const unsigned across = (channels.out + Columns - 1) / Columns, rest = blockIdx.x / across;
    channel = blockIdx.x % across * Columns;
    group = rest % channels.groups;
    column = int64_t(rest / channels.groups) * Rows;
  }
};

// A weight-gradient block sums one offset over one run of columns, for `Side` by `Side` channels.
template <int Side>
struct WeightTile {
  int split, offset, group, in, out;
  int64_t begin, end;

  template <class T>
  static unsigned count(const WeightGradient<T>& op) {
    const int64_t tiles = ceil_div(op.channels.in, Side) * ceil_div(op.channels.out, Side);
    return unsigned(tiles * op.channels.groups * op.map.offsets * op.splits);
  }

  template <class T>
  __device__ explicit WeightTile(const WeightGradient<T>& op) {
    unsigned rest = blockIdx.x;
    const auto take = [&](unsigned count) {
      const int part = rest % count;
      rest /= count;
      return part;
    };
    out = take((op.channels.out + Side - 1) / Side) * Side;
    in = take((op.channels.in + Side - 1) / Side) * Side;
    group = take(op.channels.groups);
    offset = take(op.map.offsets);
    split = rest;
    begin = op.map.split_begin(split, op.splits), end = op.map.split_begin(split + 1, op.splits);
  }
};

// Which of up to 32 offsets from `first` on are present, one bit each.
struct OffsetSets {
  uint32_t low, high;  // In the columns of the warp's first and last 16 lanes.
  uint32_t block;
};

// Each thread names one column. `scratch` has a word for each warp, and is free again on return.
template <int Threads>
__device__ __forceinline__ OffsetSets present_offsets(const Map& map, int first, int64_t column,
                                                      uint32_t* scratch) {
  uint32_t mine = 0;
  for (int k = first; k < smaller(map.offsets, first + 32); ++k) {
    mine |= uint32_t(map.source_or_none(k, column, map.columns) >= 0) << (k - first);
  }
  for (int step = 1; step < 16; step *= 2) mine |= shuffle_xor(mine, step);
  const uint32_t other = shuffle_xor(mine, 16);
  const int lane = threadIdx.x % kWarpSize;
  if (lane == 0) scratch[threadIdx.x / kWarpSize] = mine | other;
  __syncthreads();
  uint32_t block = 0;
  for (int warp = 0; warp < Threads / kWarpSize; ++warp) block |= scratch[warp];
  __syncthreads();
  return {lane < 16 ? mine : other, lane < 16 ? other : mine, block};
}

// The pairs of one offset in a stretch of columns, in order and without gaps.
struct alignas(16) PairList {
  static constexpr int kColumns = 1024;

  int32_t sources[kColumns], targets[kColumns];
  int32_t counts[8];

  // Returns their number. A barrier must lie between the last use of a list and the next call.
  template <int Threads>
  __device__ __forceinline__ int collect(const Map& map, int offset, int64_t begin, int64_t end) {
    constexpr int kWarps = Threads / kWarpSize, kRounds = kColumns / Threads;
    static_assert(kWarps <= 8);
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    const int64_t mine = begin + warp * (kColumns / kWarps) + lane;
    int32_t rows[kRounds];
    int count = 0;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      rows[round] = map.source_or_none(offset, mine + round * kWarpSize, end);
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) count += count_bits(ballot(rows[round] >= 0));
    if (lane == 0) counts[warp] = count;
    __syncthreads();
    int at = 0, total = 0;
    for (int other = 0; other < kWarps; ++other) {
      if (other == warp) at = total;
      total += counts[other];
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const uint32_t present = ballot(rows[round] >= 0);
      if (rows[round] >= 0) {
        const int place = at + count_bits(present & ((1u << lane) - 1));
        sources[place] = rows[round], targets[place] = map.target(mine + round * kWarpSize);
      }
      at += count_bits(present);
    }
    __syncthreads();
    return total;
  }
};

// These return false, having done nothing, where the GPU or the binary has no such tensor cores.
template <class T>
bool tensor_forward(const Context& context, const Conv<T>& op, int width, Out partials);
template <class T>
bool tensor_weight_gradient(const Context& context, const WeightGradient<T>& op, int side);

}  // namespace gridkit
