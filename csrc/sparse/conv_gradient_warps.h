// How a warp multiplies its part of a weight gradient's tile, which has `Side` input channels by
// `Side` output channels: on tensor cores, or one product at a time.
#pragma once

#include "sparse/pipeline.h"

namespace gridkit {

// The features and the gradients of some pairs.
template <class T, int Side>
struct GradientStage {
  // Narrow tiles take more pairs, so that a step is worth its barrier.
  static constexpr int kPairs = larger<int>(kStageDepth<T>, 4096 / (Side * sizeof(T)));

  static constexpr int kRowBytes = (Side + 8) * sizeof(T);  // The padding avoids bank conflicts.
  static constexpr unsigned kFeatures = 0, kGradients = kPairs * kRowBytes;

  alignas(16) char bytes[2 * kPairs * kRowBytes];

  // The byte at which an element lies, from kFeatures or kGradients on.
  static __device__ unsigned place(unsigned pair, unsigned channel) {
    return pair * kRowBytes + channel * sizeof(T);
  }

  __device__ T* at(unsigned place) { return at_byte<T>(this, place); }
};

// The tile is cut into blocks of 16 by 16 channels, and a warp has every other one in both
// directions.
template <class T, int Side>
class TensorGradientWarp : public LoneWarp {
 public:
  using Stage = GradientStage<T, Side>;

  // So many of the tile's input and output channels exist. Most blocks beyond them are skipped.
  __device__ TensorGradientWarp(int inputs, int outputs)
      : top_(warp_index() / 2 * 16),
        left_(warp_index() % 2 * 16),
        inputs_(inputs - top_),
        outputs_(outputs) {
    const unsigned lane = lane_index();
    const unsigned quarter = sizeof(T) == 2 ? lane / 8 : 0;
    const unsigned own =
        sizeof(T) == 2 ? Stage::place(lane % 8, 0) : Stage::place(lane % 4, lane / 4);
    features_ = kept(Stage::kFeatures + Stage::place(0, top_) + quarter_place(true, quarter) + own);
    gradients_ =
        kept(Stage::kGradients + Stage::place(0, left_) + quarter_place(false, quarter) + own);
  }

  __device__ __forceinline__ void multiply(Stage& stage) {
    if (inputs_ <= 0) return;
    if constexpr (Side == 128) {
      if (outputs_ <= 96) return multiply_blocks<3>(stage);
    }
    multiply_blocks<kBlocks>(stage);
  }

  template <class Visit>
  __device__ __forceinline__ void each_sum(const Visit& visit) const {
    const int row = top_ + lane_index() / 4, column = left_ + lane_index() % 4 * 2;
#pragma unroll
    for (int down = 0; down < kBlocks; ++down) {
#pragma unroll
      for (int i = 0; i < 8 * kBlocks; ++i) {
        visit(row + down * 32 + i % 4 / 2 * 8, column + i / 8 * 32 + i % 8 / 4 * 8 + i % 2,
              sums_[down][i / 4][i % 4]);
      }
    }
  }

 private:
  static constexpr int kBlocks = Side / 32;

  template <int Across>
  __device__ __forceinline__ void multiply_blocks(Stage& stage) {
#pragma unroll
    for (int pair = 0; pair < Stage::kPairs; pair += kMmaDepth<T>) {
      Fragment features[kBlocks], gradients[kBlocks];
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        features[b] = load(stage, features_ + Stage::place(pair, b * 32), true);
        if (b < Across) gradients[b] = load(stage, gradients_ + Stage::place(pair, b * 32), false);
      }
#pragma unroll
      for (int down = 0; down < kBlocks; ++down) {
        if (down > 0 && down * 32 >= inputs_) break;
#pragma unroll
        for (int i = 0; i < 2 * Across; ++i) {
          const uint32_t* half = gradients[i / 2].at + i % 2 * 2;
          multiply_accumulate(T{}, sums_[down][i], features[down], half[0], half[1]);
        }
      }
    }
  }

  // A fragment is 16 channels of kMmaDepth pairs, in four quarters. The left operand of an
  // instruction wants the channels to change first, and two right operands want the pairs to.
  static __device__ unsigned quarter_place(bool left, unsigned quarter) {
    const unsigned later = left ? quarter / 2 : quarter % 2,
                   further = left ? quarter % 2 : quarter / 2;
    return Stage::place(later * kChunk<T>, further * 8);
  }

  // In 16 bits, each lane names a row of one quarter. In 32 bits, it reads a word of each.
  static __device__ __forceinline__ Fragment load(Stage& stage, unsigned place, bool left) {
    if constexpr (sizeof(T) == 2) {
      return load_matrices_transposed(stage.at(place));
    } else {
      Fragment words;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        words.at[i] = round_to_tf32(*stage.at(place + quarter_place(left, i)));
      return words;
    }
  }

  const int top_, left_, inputs_, outputs_;
  unsigned features_, gradients_;
  float sums_[kBlocks][2 * kBlocks][4] = {};
};

// For exact float32, for float64, and for GPUs without tensor cores. The threads stand 16 down and
// 8 across, and each has runs of channels that it reads with one access.
template <class T, int Side>
class PlainGradientWarp : public LoneWarp {
 public:
  using Stage = GradientStage<T, Side>;

  __device__ PlainGradientWarp(int inputs, int /* outputs */)
      : has_work_(int(warp_index() * 4 * kInputs) < inputs),
        features_(kept(Stage::kFeatures + Stage::place(0, input()))),
        gradients_(kept(Stage::kGradients + Stage::place(0, output(0)))) {}

  __device__ __forceinline__ void multiply(Stage& stage) {
    if (!has_work_) return;
#pragma unroll kUnrolled
    for (int pair = 0; pair < Stage::kPairs; ++pair) {
      const auto features = Run<T, kInputs>::read(stage.at(features_ + Stage::place(pair, 0)));
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const auto gradients =
            Run<T, kRun>::read(stage.at(gradients_ + Stage::place(pair, run * 8 * kRun)));
#pragma unroll
        for (int i = 0; i < kInputs * kRun; ++i) {
          sums_[run][i] += widen(features.at[i / kRun]) * widen(gradients.at[i % kRun]);
        }
      }
    }
  }

  template <class Visit>
  __device__ __forceinline__ void each_sum(const Visit& visit) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int i = 0; i < kInputs * kRun; ++i) {
        visit(input() + i / kRun, output(run) + i % kRun, sums_[run][i]);
      }
    }
  }

 private:
  static constexpr int kInputs = Side / 16, kRun = smaller(4, kChunk<T>), kRuns = Side / 8 / kRun;
  static constexpr int kUnrolled = 512 / (kInputs * kRun * kRuns);  // Pairs, for 512 products.

  static __device__ int input() { return threadIdx.x / 8 * kInputs; }
  static __device__ int output(int run) { return (run * 8 + threadIdx.x % 8) * kRun; }

  const bool has_work_;
  const unsigned features_, gradients_;
  Wide<T> sums_[kRuns][kInputs * kRun] = {};
};

}  // namespace gridkit
