// What a block of a CUDA weight gradient does, however its warps multiply.
#pragma once

#include "sparse/conv_gradient_shares.h"

namespace gridkit {

// What this block computes. Blocks that read the same rows are neighbours, and meet in the cache.
template <int Side>
struct GradientTile {
  int out, in, group, share;

  template <class T>
  static unsigned count(const Gradient<T>& job) {
    const int64_t tiles = ceil_div(job.channels.in, Side) * ceil_div(job.channels.out, Side);
    return unsigned(tiles * job.channels.groups * job.shares.count());
  }

  __device__ explicit GradientTile(Channels channels) {
    unsigned rest = blockIdx.x;
    const auto take = [&](unsigned count) {
      const int part = rest % count;
      rest /= count;
      return part;
    };
    out = take((channels.out + Side - 1) / Side) * Side;
    in = take((channels.in + Side - 1) / Side) * Side;
    group = take(channels.groups);
    share = rest;
  }
};

// Fills the stages from a share's pairs. A thread copies the same chunk of several, which it has
// read a step earlier.
template <class T, int Side, class Warp>
class GradientLoader {
  using Stage = typename Warp::Stage;
  static constexpr int kAcross = Side / kChunk<T>, kDown = Warp::kThreads / kAcross;
  static constexpr int kRounds = Stage::kPairs / kDown;
  static_assert(PairLists::kRun % Stage::kPairs == 0);
  using Pairs = Run<Pair, kRounds>;

 public:
  // For `steps` of the share's steps, after those that are `done`.
  __device__ GradientLoader(const Gradient<T>& job, const GradientTile<Side>& tile,
                            Shares::One share, int done, int steps)
      : job_(job),
        apart_(share.count),
        next_(share.index + done * apart_),
        last_(next_ + (steps - 1) * apart_) {
    const int row = threadIdx.x / kAcross, part = threadIdx.x % kAcross * kChunk<T>;
    list_ = kept(job.shares.lists.of(share.offset) + row * kRounds);
    if (steps > 0) read_pairs();
    stage_place_ = kept(Stage::place(row, part));
    features_ = kept(job.features.channel(tile.group, tile.in + part));
    gradients_ = kept(job.gradients.channel(tile.group, tile.out + part));
    // In one comparison, a row must exist and the chunk must lie inside it.
    sources_end_ = kept(tile.in + part < job.channels.in ? job.sources : 0);
    targets_end_ = kept(tile.out + part < job.channels.out ? job.targets : 0);
  }

  __device__ __forceinline__ void start(Stage& stage) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const auto [source, target] = pairs_.at[round];
      feature_copies_[round].start(stage.at(Stage::kFeatures + place(round)),
                                   job_.features.in_row(features_, source),
                                   is_index(source, sources_end_));
      gradient_copies_[round].start(stage.at(Stage::kGradients + place(round)),
                                    job_.gradients.in_row(gradients_, target),
                                    is_index(target, targets_end_));
    }
    next_ = smaller(next_ + apart_, last_);
    read_pairs();
  }

  __device__ __forceinline__ void finish(Stage& stage) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      feature_copies_[round].finish(stage.at(Stage::kFeatures + place(round)));
      gradient_copies_[round].finish(stage.at(Stage::kGradients + place(round)));
    }
  }

 private:
  __device__ void read_pairs() {
    pairs_ = Pairs::read(advanced(list_, next_, Stage::kPairs * sizeof(Pair)));
  }

  __device__ unsigned place(int round) const {
    return stage_place_ + Stage::place(round * kDown, 0);
  }

  const Gradient<T>& job_;
  unsigned apart_, next_, last_;  // In steps through the whole list.
  const Pair* list_;
  Pairs pairs_{};
  unsigned stage_place_;
  const T *features_, *gradients_;
  int32_t sources_end_, targets_end_;
  ChunkCopy feature_copies_[kRounds], gradient_copies_[kRounds];
};

// A block's registers sum one leg of this many pairs. Tensor cores add 16 at a time, and a 16-bit
// result needs fewer digits. gridkit/sparse/_ops/tiles.py has the larger number too.
template <class T>
constexpr int kLeg = sizeof(T) == 2 ? 32768 : 2048;

// The sums of a later leg are added to those that the same thread has written before.
template <class T, int Side, class Warp>
__device__ __forceinline__ void write_leg(const Gradient<T>& job, const GradientTile<Side>& tile,
                                          bool is_later, const Warp& warp) {
  using Exit = TileExit<T, Side, Side, Warp>;
  const Channels channels = job.channels;
  const int channel = tile.out + Exit::channel(), count = channels.out - channel;
  const int64_t first =
      tile.share * job.weights_of_an_offset() + tile.group * channels.out + channel;
  const bool chunked = is_chunked(job.narrow, channels.out) && is_chunked(job.wide, 0);
  Warp::template first_stage<Exit>()->pass(warp, [&](int row, Sums<T> sums) {
    if (count <= 0 || tile.in + row >= channels.in) return;
    const int64_t at = first + (tile.in + row) * channels.all_out();
    if (is_later) {
#pragma unroll
      for (int e = 0; e < kChunk<T>; ++e) {
        if (e < count)
          sums.at[e] += job.wide != nullptr ? job.wide[at + e] : widen(job.narrow[at + e]);
      }
    }
    if (job.wide != nullptr) return write_sums(job.wide + at, sums, count, chunked);
    write_sums(job.narrow + at, sums, count, chunked);
  });
}

template <class T, int Side, class Warp>
__device__ __forceinline__ void sum_share(const Gradient<T>& job) {
  using Stage = typename Warp::Stage;
  const GradientTile<Side> tile(job.channels);
  const Shares::One share = job.shares.find(tile.share);
  constexpr int kSteps = kLeg<T> / Stage::kPairs;
  const int all = known_uniform(share.steps(Stage::kPairs));
  // A share without pairs still writes its zeros.
  for (int done = 0; done < larger(all, 1); done += kSteps) {
    const int steps = smaller(all - done, kSteps);
    Warp warp(job.channels.in - tile.in, job.channels.out - tile.out);
    GradientLoader<T, Side, Warp> loader(job, tile, share, done, steps);
    pipeline(warp, Warp::template first_stage<Stage>(), job.stages, steps, loader,
             [&](Stage& stage) { warp.multiply(stage); });
    write_leg(job, tile, done > 0, warp);
  }
}

// Launches a kernel that calls sum_share. Without a number of stages, there are as many as fit.
template <int Side, class Warp, class T>
void start_shares(const Context& context, void (*kernel)(Gradient<T>), Gradient<T> job,
                  int stages = 0) {
  constexpr size_t kStage = sizeof(typename Warp::Stage);
  job.stages = stages > 0 ? stages : stages_that_fit(context, Side, kStage, 0);
  launch(context, kernel, {GradientTile<Side>::count(job), Warp::kThreads, job.stages * kStage},
         job);
}

// In conv_sm90a.cu, for a side of 64 or 128.
template <class T>
void start_warpgroups(const Context& context, const Gradient<T>& job, int side);

}  // namespace gridkit
