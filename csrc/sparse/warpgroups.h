// How the warps of 9.0 multiply, four at a time: see "On 9.0" in docs/kernels.md.
#pragma once

#include "common/wgmma.h"
#include "sparse/conv_warps.h"

namespace gridkit {

// Each of a block's `Groups` warpgroups keeps 64 rows of `Width` sums. Its products run while it
// starts the copies of a later stage.
template <int Groups, int Width, int Stages>
class Warpgroup {
 public:
  static constexpr int kThreads = Groups * kWarpgroupSize, kLeastStages = Stages;
  static constexpr bool kIsAsynchronous = true;

  __device__ Warpgroup() { pin(sums_); }

  template <class Stage>
  static __device__ Stage* first_stage() {
    return panel_memory<Stage>();
  }

  static __device__ void wait_for_a_stage(int /* stages */) {
    wait_for_copies<Stages - 2>();
    show_copies_to_products();
  }

  __device__ void wait_for_sums() {
    wait_for_products();
    pin(sums_);
  }

  // In every 8 channels, a thread has two of two rows.
  template <class Visit>
  __device__ __forceinline__ void each_sum(const Visit& visit) const {
    const int row = threadIdx.x / kWarpSize * 16 + lane_index() / 4, column = lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < Width / 2; ++i)
      visit(row + i % 4 / 2 * 8, column + i / 4 * 8 + i % 2, sums_[i]);
  }

  static constexpr int kQuads = Width / 8;
  __device__ float* quad(int number) { return sums_ + 4 * number; }

 protected:
  // For the first `Used` channels. ptxas would serialise the products if a branch lay between them,
  // or between them and their commit.
  template <class T, int Count, int Used, bool LeftTransposed, bool RightTransposed>
  __device__ __forceinline__ void start(const void* left, const void* right) {
    const uint64_t lefts = descriptor(left), rights = descriptor(right);
    begin_products();
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      start_product<T, Used, LeftTransposed, RightTransposed>(
          sums_, lefts + i * bytes_to_next_terms(LeftTransposed) / 16,
          rights + i * bytes_to_next_terms(RightTransposed) / 16);
    }
    commit_products();
  }

  const unsigned group_ = known_uniform(threadIdx.x / kWarpgroupSize);

 private:
  float sums_[Width / 2] = {};
};

// With these, an SM holds two blocks, or one of the widest.
constexpr int forward_stages(int width) { return width == 64 || width == 256 ? 4 : 3; }

template <class T, int Width>
class ForwardWarpgroup : public Warpgroup<2, Width, forward_stages(Width)> {
 public:
  using Stage = ForwardStage<T, Width, kPanelRowBytes / 16>;
  static constexpr int kSkipping = kPanelRows / kBundleRows;

  __device__ ForwardWarpgroup(bool transposed, int /* channels */) : transposed_(transposed) {}

  __device__ uint32_t own_offsets(const uint32_t (&of_bundles)[kBundles]) const {
    return of_bundles[this->group_ * kSkipping + lane_index() % kSkipping];
  }

  __device__ __forceinline__ void multiply(Stage& stage, uint32_t bundles, int depth) {
    if (bundles == 0) return;
    if (depth > 3 * kProductDepth) return start_products<4>(stage);
    depth > 2 * kProductDepth ? start_products<3>(stage) : start_products<2>(stage);
  }

 private:
  // A product takes weights with a row for each output channel as the plain ones.
  template <int Count>
  __device__ __forceinline__ void start_products(Stage& stage) {
    const T* features = stage.at(this->group_ * kPanelBytes);
    const T* weights = stage.at(kTileRows * Stage::kRowBytes);
    if (transposed_) return this->template start<T, Count, Width, false, false>(features, weights);
    this->template start<T, Count, Width, false, true>(features, weights);
  }

  const bool transposed_;
};

// The features and the gradients of 64 pairs, in a panel for each 64 channels.
template <class T, int Side>
struct GradientPanels {
  static constexpr int kPairs = kPanelRows;
  static constexpr unsigned kFeatures = 0, kGradients = Side / 64 * kPanelBytes;

  alignas(16) char bytes[2 * kGradients];

  static __device__ unsigned place(unsigned pair, unsigned channel) {
    const unsigned in_a_row = channel % 64 * unsigned(sizeof(T)) ^ pair % 8 * 16;
    return channel / 64 * kPanelBytes + pair * kPanelRowBytes + in_a_row;
  }

  __device__ T* at(unsigned place) { return at_byte<T>(this, place); }
};

// A warpgroup has 64 of the tile's input channels.
template <class T, int Side>
class GradientWarpgroup : public Warpgroup<Side / 64, Side, 3> {
 public:
  using Stage = GradientPanels<T, Side>;

  __device__ GradientWarpgroup(int inputs, int outputs)
      : has_work_(int(this->group_ * 64) < inputs), outputs_(outputs) {}

  __device__ __forceinline__ void multiply(Stage& stage) {
    if (!has_work_) return;
    if constexpr (Side == 128) {
      if (outputs_ <= 96) return start_products<96>(stage);
    }
    start_products<Side>(stage);
  }

 private:
  template <int Used>
  __device__ __forceinline__ void start_products(Stage& stage) {
    this->template start<T, Stage::kPairs / kProductDepth, Used, true, true>(
        stage.at(Stage::kFeatures + this->group_ * kPanelBytes), stage.at(Stage::kGradients));
  }

  const bool has_work_;
  const int outputs_;
};

}  // namespace gridkit
