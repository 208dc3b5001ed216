// How a block of a CUDA convolution reads its part of the map, and fills its stages.
#pragma once

#include "sparse/conv_tiles.h"

namespace gridkit {

// The input rows of a tile at one offset. Each quarter lies as its threads copy it: the first row
// of each of its four bundles, then the second, and so on.
struct Sources {
  Run<int32_t, 4> rows[4][kBundleRows];
};

// What lies in shared memory after the stages, and before the sources.
struct alignas(16) Bookkeeping {
  int32_t targets[kTileRows];  // The output row of each column, or -1.
  uint32_t offsets[kBundles];  // A bit for each of the sources that a bundle has.
  bool is_last;                // Of the tile's shares.
};

constexpr int kOffsetBatch = 9;  // Shared memory has room for one or three times so many.

// The offsets that are in shared memory together.
struct OffsetRange {
  int first, step, count;
};

// The room for so many offsets, of which the last step may take more than there are.
GK_SHARED_FN int room_for_sources(int offsets) { return (offsets + 3) / 4 * 4; }

// A thread copies the entries of one column there, and its target. It returns a bit for each step
// that has any. A tile waits for memory only once, because no load has a condition: those beyond
// the column's end repeat the last.
template <int Most>
__device__ __forceinline__ uint32_t copy_column(const Map& map, int64_t column, OffsetRange range,
                                                int packing, Bookkeeping& books, Sources* sources) {
  const unsigned lane = lane_index(), quarter = threadIdx.x / kWarpSize;
  const auto own = [&](int offset) -> int32_t& {
    return sources[offset].rows[quarter][lane % kBundleRows].at[lane / kBundleRows];
  };
  const bool exists = column < map.columns;
  column = smaller(column, map.columns - 1);
  const int32_t* entry = map.table + range.first * map.columns + column;
  const int64_t apart = range.step * map.columns;
  int32_t entries[Most];
#pragma unroll
  for (int i = 0; i < Most; ++i) {
    entries[i] = *entry;
    if (i + 1 < range.count) entry += apart;
  }
  const int32_t target = map.target(column);
  books.targets[threadIdx.x] = exists ? target : -1;
  const int32_t rows = exists ? map.rows : 0;
  uint32_t offsets = 0;
#pragma unroll
  for (int i = 0; i < Most; ++i) {
    const bool is_row = is_index(entries[i], rows);
    own(i) = is_row ? entries[i] : -1;
    offsets |= is_row ? 1u << i : 0;
  }
  offsets &= (1u << range.count) - 1;
  uint32_t steps = packing == 0 ? offsets : 0;
#pragma unroll 1
  for (int step = 0; packing > 0 && offsets != 0; ++step, offsets >>= 1 << packing) {
    steps |= uint32_t((offsets & ((1u << (1 << packing)) - 1)) != 0) << step;
  }
#pragma unroll 1
  for (int spare = range.count; spare < room_for_sources(range.count); ++spare) own(spare) = -1;
  return steps;
}

// The whole block calls this, and gets a bit for each step that the tile has.
template <class T>
__device__ __forceinline__ uint32_t look_up(const Forward<T>& job, int64_t first_column,
                                            OffsetRange range, Bookkeeping& books,
                                            Sources* sources) {
  if (threadIdx.x < kTileRows) {
    const Map& map = job.op.map;
    const int64_t column = first_column + threadIdx.x;
    uint32_t own =
        range.count > kOffsetBatch
            ? copy_column<3 * kOffsetBatch>(map, column, range, job.packing, books, sources)
            : copy_column<kOffsetBatch>(map, column, range, job.packing, books, sources);
    for (int step = 1; step < kBundleRows; step *= 2) own |= shuffle_xor(own, step);
    if (threadIdx.x % kBundleRows == 0) books.offsets[threadIdx.x / kBundleRows] = own;
  }
  __syncthreads();
  uint32_t offsets = books.offsets[lane_index() % kBundles];
  for (int step = 1; step < kBundles; step *= 2) offsets |= shuffle_xor(offsets, step);
  return known_uniform(offsets);
}

// Steps through the input channels of each offset in a set.
template <int Depth>
struct Cursor {
  uint32_t offsets;
  int channel = 0;

  // A bit for each lane whose own set has the present offset.
  __device__ uint32_t lanes_with(uint32_t own) const {
    return ballot(own & offsets & (0 - offsets));
  }

  __device__ void advance(int channels) {
    channel += Depth;
    if (channel >= channels) channel = 0, offsets &= offsets - 1;
  }
};

// The threads stand in 32 rows, with a chunk for each. Together they copy a bundle of each quarter
// of the tile, or a round of 32 rows of weights.
template <class T, class Warp>
class ForwardLoader {
  using Stage = typename Warp::Stage;
  static constexpr int kRounds = Stage::kWeightRows / 32;
  static_assert(Warp::kThreads == 32 * Stage::kAcross);

 public:
  template <int Width>
  __device__ ForwardLoader(const Forward<T>& job, const ForwardTile<Width>& tile, OffsetRange range,
                           uint32_t offsets, const Bookkeeping& books, Sources* sources)
      : job_(job),
        matrix_step_(range.step * job.weight.offset_step * (1 << job.packing)),
        sources_(sources),
        cursor_{offsets} {
    const unsigned row = threadIdx.x / Stage::kAcross, quarter = row / kBundleRows;
    const unsigned part = threadIdx.x % Stage::kAcross * kChunk<T>;
    constexpr unsigned kWatched = larger(4, Warp::kSkipping);
    own_offsets_ = books.offsets[quarter * 4 / kWatched * kWatched + lane_index() % kWatched];

    // A term of the stage is a channel of one of the step's offsets.
    const auto offset_of = [&](unsigned term) { return (term << job.packing) / Stage::kDepth; };
    const auto channel_of = [&](unsigned term) {
      return term & ((Stage::kDepth >> job.packing) - 1);
    };
    sources_place_ = kept(offset_of(part) * sizeof(Sources) + row * sizeof(Run<int32_t, 4>));
    features_place_ = kept(Stage::place(quarter * 4 * kBundleRows + row % kBundleRows, part));
    features_ = kept(job.features.channel(tile.group, channel_of(part)));
    features_depth_ = kept(job.op.channels.in - channel_of(part));

    const ChunkedWeight<T>& weight = job.weight;
    const int term = weight.transposed ? part : row % Stage::kDepth;
    const int channel = weight.transposed ? row : row - term + part;
    const T* first = weight.data + tile.group * weight.group_stride;
    first = advanced(first, tile.channel + channel, weight.column_bytes);
    weights_place_ = kept(Stage::place(kTileRows + row, part));
    weights_ = kept(advanced(first, channel_of(term), weight.depth_bytes));
    weights_depth_ = kept(job.op.channels.in - channel_of(term));
    weights_width_ = kept(tile.channels - channel);
    weights_offsets_ = kept(range.count - offset_of(term));
    const int first_offset = range.first + offset_of(term) * range.step;
    first_matrix_ = kept(weight.first_offset + first_offset * weight.offset_step);
  }

  __device__ __forceinline__ void start(Stage& stage) {
    const int step = trailing_zeros(cursor_.offsets), channel = cursor_.channel;
    const int offset = step << job_.packing;
    const uint32_t bundles = cursor_.lanes_with(own_offsets_);
    const auto rows = *at_byte<Run<int32_t, 4>>(sources_ + offset, sources_place_);
    const T* from = advanced(features_, channel, sizeof(T));
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      if (Warp::kSkipping == 1 ? !(bundles & 1 << b) : bundles == 0) continue;
      feature_copies_[b].start(features(stage, b), job_.features.in_row(from, rows.at[b]),
                               rows.at[b] >= 0 && channel < features_depth_);
    }
    const ChunkedWeight<T>& weight = job_.weight;
    from = advanced(weights_, first_matrix_ + step * matrix_step_, weight.offset_bytes);
    from = advanced(from, channel, weight.depth_bytes);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      // A square of weights that is deeper than 32 takes several rounds.
      const int deeper = weight.transposed ? 0 : round * 32 % Stage::kDepth;
      const int further = round * 32 - deeper;
      weight_copies_[round].start(
          weights(stage, round),
          advanced(advanced(from, further, weight.column_bytes), deeper, weight.depth_bytes),
          offset < weights_offsets_ && channel + deeper < weights_depth_ &&
              further < weights_width_);
    }
    cursor_.advance(job_.terms);
  }

  __device__ __forceinline__ void finish(Stage& stage) const {
#pragma unroll
    for (int b = 0; b < 4; ++b) feature_copies_[b].finish(features(stage, b));
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      weight_copies_[round].finish(weights(stage, round));
  }

 private:
  __device__ T* features(Stage& stage, int bundle) const {
    return stage.at(features_place_ + bundle * Stage::kBundleBytes);
  }

  __device__ T* weights(Stage& stage, int round) const {
    return stage.at(weights_place_ + round * 32 * Stage::kRowBytes);
  }

  const Forward<T>& job_;
  const int matrix_step_;  // Through the weight, for one step of the range.
  Sources* const sources_;
  Cursor<Stage::kDepth> cursor_;
  uint32_t own_offsets_;  // The lanes have those of the bundles that decide what this warp copies.
  unsigned sources_place_, features_place_, weights_place_;
  // This thread's chunks in the first step, and how far it is from there to the tensors' ends.
  const T *features_, *weights_;
  int first_matrix_, features_depth_, weights_depth_, weights_width_, weights_offsets_;
  ChunkCopy feature_copies_[4], weight_copies_[kRounds];
};

}  // namespace gridkit
