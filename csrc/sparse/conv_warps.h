// How a warp multiplies its part of a forward tile: on tensor cores, or one product at a time.
#pragma once

#include "sparse/pipeline.h"

namespace gridkit {

// The features and the weights of one step. Both are rows of `Across` chunks, and the functions
// give the byte at which an element lies.
template <class T, int Width, int Across = 4>
struct ForwardStage {
  static constexpr unsigned kAcross = Across, kDepth = Across * kChunk<T>, kRowBytes = 16 * Across;
  static constexpr unsigned kBundleBytes = kBundleRows * kRowBytes;
  static constexpr int kWeightRows = round_up(Width, larger(32u, kDepth));

  Chunk<T> chunks[kTileRows + kWeightRows][Across];

  // The chunks of a row are permuted, so that one chunk of 8 rows is read without a bank conflict.
  // The permutation repeats in every bundle. With 8 chunks, it is that of a panel in wgmma.h.
  static __device__ unsigned place(unsigned row, unsigned column) {
    const unsigned permutation = Across == 8 ? row % 8 : (row & 2) | (row >> 2 & 1);
    return row * kRowBytes + (column * unsigned(sizeof(T)) ^ permutation * 16);
  }

  // The weights keep the direction that they have in global memory. Transposed, there is a row for
  // each output channel. Otherwise they are squares, with a row for each input channel.
  static __device__ unsigned transposed_weight(unsigned depth, unsigned channel) {
    return place(kTileRows + channel, depth);
  }

  static __device__ unsigned weight(unsigned depth, unsigned channel) {
    return place(kTileRows + channel / kDepth * kDepth + depth, channel % kDepth);
  }

  __device__ T* at(unsigned place) { return at_byte<T>(this, place); }
};

// A warp has `Channels` of the tile's channels, in every kDown-th bundle. Neighbouring bundles lack
// nearly the same offsets, so the warps get nearly the same work and seldom wait for each other.
// In each bundle, a thread has two rows.
template <class T, int Width, int Channels>
class ForwardWarp : public LoneWarp {
 public:
  using Stage = ForwardStage<T, Width>;
  static constexpr int kDown = kTileWarps / ceil_div(Width, Channels), kOwn = kBundles / kDown;
  static constexpr int kSkipping = 1;  // So many bundles skip an offset together.

  // `channels` is how many of the tile's exist.
  __device__ ForwardWarp(bool transposed, int channels)
      : transposed_(transposed),
        first_bundle_(warp_index() % kDown),
        first_channel_(warp_index() / kDown * Channels),
        has_work_(int(first_channel_) < channels) {}

  // Lane b gets the offsets of the warp's b-th bundle, so that a ballot tells which have one.
  __device__ uint32_t own_offsets(const uint32_t (&of_bundles)[kBundles]) const {
    return has_work_ && lane_index() < kOwn ? of_bundles[first_bundle_ + lane_index() * kDown] : 0;
  }

  // A thread's sums as they lie in its registers, four at a time.
  static constexpr int kQuads = kOwn * Channels / 16;
  __device__ Wide<T>* quad(int number) { return sums_[number % kOwn][number / kOwn]; }

 protected:
  static constexpr unsigned kBytesApart = kDown * Stage::kBundleBytes;

  // The thread's channels are `first`, and others `step` apart.
  template <class Visit>
  __device__ __forceinline__ void each_sum(int first, int step, const Visit& visit) const {
    if (!has_work_) return;
#pragma unroll
    for (int bundle = 0; bundle < kOwn; ++bundle) {
      const int row = (first_bundle_ + bundle * kDown) * kBundleRows + lane_index() % 4 * 2;
#pragma unroll
      for (int i = 0; i < Channels / 4; ++i) {
        visit(row + i % 2, first_channel_ + first + i / 2 * step, sums_[bundle][i / 4][i % 4]);
      }
    }
  }

  const bool transposed_;
  const unsigned first_bundle_, first_channel_;
  const bool has_work_;
  // The last axis holds two channels of two rows, as a tensor-core instruction leaves them.
  Wide<T> sums_[kOwn][Channels / 16][4] = {};
};

constexpr int tensor_warp_channels(int width) {
  return width % 48 == 0 ? 48 : width > 32 ? 32 : 16;
}

// An instruction multiplies 16 rows on the left by 8 columns on the right. The weights stand on the
// left, so that the features can be skipped 8 rows at a time.
template <class T, int Width, int Channels = tensor_warp_channels(Width)>
class TensorWarp : public ForwardWarp<T, Width, Channels> {
  using Base = ForwardWarp<T, Width, Channels>;

 public:
  using Stage = typename Base::Stage;

  __device__ TensorWarp(bool transposed, int channels) : Base(transposed, channels) {
    const unsigned lane = lane_index();
    features_ =
        kept(Stage::place(this->first_bundle_ * kBundleRows + lane % 8, lane / 8 * kChunk<T>));
#pragma unroll
    for (int i = 0; i < kPlaces; ++i) weights_[i] = kept(weight_place(i));
  }

  // `bundles` has a bit for each of the warp's that has the stage's offset. `depth` terms are
  // left, of which the stage holds the first.
  __device__ __forceinline__ void multiply(Stage& stage, uint32_t bundles, int depth) {
    if (bundles == 0) return;
    Fragment weights[kBlocks][2];
    load_weights(stage, weights);
#pragma unroll
    for (int first = 0; first < Base::kOwn; first += kBatch) {
      if (!(bundles >> first & ((1 << kBatch) - 1))) continue;
      multiply_batch(stage, bundles, first, depth, weights);
    }
  }

  template <class Visit>
  __device__ __forceinline__ void each_sum(const Visit& visit) const {
    Base::each_sum(lane_index() / 4, 8, visit);
  }

 private:
  // The weights are blocks of 16 channels, each with two halves of the stage's depth.
  static constexpr int kBlocks = Channels / 16, kPlaces = larger(4, 2 * kBlocks);
  static constexpr int kBatch = 4;  // Bundles, whose loads and products overlap.

  __device__ __forceinline__ void multiply_batch(Stage& stage, uint32_t bundles, int first,
                                                 int depth, const Fragment (&weights)[kBlocks][2]) {
    Fragment rows[kBatch];
#pragma unroll
    for (int b = first; b < first + kBatch; ++b) {
      rows[b - first] = rounded<T>(load_matrices(stage.at(features_ + b * Base::kBytesApart)));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half == 1 && depth <= kMmaDepth<T>) break;
#pragma unroll
      for (int b = first; b < first + kBatch; ++b) {
        if (!(bundles & 1 << b)) continue;
        const uint32_t* right = rows[b - first].at + 2 * half;
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          multiply_accumulate(T{}, this->sums_[b][block], weights[block][half], right[0], right[1]);
        }
      }
    }
  }

  // No instruction transposes 32-bit elements, so a lane reads the words of those by itself.
  __device__ bool reads_words() const { return sizeof(T) == 4 && !this->transposed_; }

  // Where the lane reads half i % 2 of block i / 2, or else word i of the first half.
  __device__ unsigned weight_place(unsigned i) const {
    const unsigned lane = lane_index(), first = this->first_channel_;
    const unsigned depth = i % 2 * kMmaDepth<T>, channel = first + i / 2 * 16;
    if (reads_words()) return Stage::weight(lane % 4 + i / 2 * 4, first + lane / 4 + i % 2 * 8);
    if (this->transposed_) {
      return Stage::transposed_weight(depth + lane / 16 * kChunk<T>, channel + lane % 16);
    }
    return Stage::weight(depth + lane / 16 * 8 + lane % 8, channel + lane / 8 % 2 * 8);
  }

  __device__ __forceinline__ void load_weights(Stage& stage,
                                               Fragment (&weights)[kBlocks][2]) const {
    if (this->transposed_) {
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        weights[i / 2][i % 2] = rounded<T>(load_matrices(stage.at(weights_[i])));
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      Fragment& half = weights[i / 2][i % 2];
      if constexpr (sizeof(T) == 2) {
        half = load_matrices_transposed(stage.at(weights_[i]));
      } else {
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          half.at[word] = round_to_tf32(*stage.at(weights_[word] + i * Stage::kBundleBytes));
        }
      }
    }
  }

  unsigned features_, weights_[kPlaces];
};

// For exact float32, for float64, and for GPUs without tensor cores. A thread has 4 channels, which
// are chosen so that it reads whole runs of weights.
template <class T, int Width>
class PlainWarp : public ForwardWarp<T, Width, 32> {
  using Base = ForwardWarp<T, Width, 32>;

 public:
  using Stage = typename Base::Stage;

  __device__ PlainWarp(bool transposed, int channels) : Base(transposed, channels) {
    const unsigned quad = lane_index() / 4, first = this->first_channel_;
    features_ = kept(Stage::place(this->first_bundle_ * kBundleRows + lane_index() % 4 * 2, 0));
    weights_ = kept(transposed ? Stage::transposed_weight(0, first + quad)
                               : Stage::weight(0, first + 4 * quad));
  }

  __device__ __forceinline__ void multiply(Stage& stage, uint32_t bundles, int depth) {
    if (bundles == 0) return;
#pragma unroll
    for (int first = 0; first < kStageDepth<T>; first += kRun) {
      if (first > 0 && first >= depth) break;
      Wide<T> weights[kRun][4];
      load_weights(stage, first, weights);
      // A row's permutation is an exclusive or, and so is any move within it.
      const unsigned features = features_ ^ first * sizeof(T);
#pragma unroll
      for (int b = 0; b < Base::kOwn; ++b) {
        if (bundles & 1 << b)
          add(this->sums_[b], weights, stage.at(features + b * Base::kBytesApart));
      }
    }
  }

  template <class Visit>
  __device__ __forceinline__ void each_sum(const Visit& visit) const {
    const int quad = lane_index() / 4;
    Base::each_sum(this->transposed_ ? quad : 4 * quad, this->transposed_ ? 8 : 1, visit);
  }

 private:
  static constexpr int kRun = smaller(4, kChunk<T>);
  using Values = Run<T, kRun>;

  static __device__ __forceinline__ void add(Wide<T> (&sums)[2][4],
                                             const Wide<T> (&weights)[kRun][4], const T* features) {
    const Values rows[] = {Values::read(features), Values::read(features + kStageDepth<T>)};
#pragma unroll
    for (int d = 0; d < kRun; ++d) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums[i / 4][i % 4] += weights[d][i / 2] * widen(rows[i % 2].at[d]);
      }
    }
  }

  __device__ __forceinline__ void load_weights(Stage& stage, unsigned first,
                                               Wide<T> (&weights)[kRun][4]) const {
    if (this->transposed_) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const unsigned place = (weights_ ^ first * sizeof(T)) + c * Stage::kBundleBytes;
        const Values run = Values::read(stage.at(place));
#pragma unroll
        for (int d = 0; d < kRun; ++d) weights[d][c] = widen(run.at[d]);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int d = i % kRun, start = i / kRun * kRun;
      const Values run = Values::read(stage.at(weights_ ^ Stage::place(first + d, start)));
#pragma unroll
      for (int c = 0; c < kRun; ++c) weights[d][start + c] = widen(run.at[c]);
    }
  }

  unsigned features_, weights_;
};

}  // namespace gridkit
