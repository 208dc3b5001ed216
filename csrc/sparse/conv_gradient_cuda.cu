// The weight gradient on CUDA: for each offset, features^T @ gradients over its pairs. See "The
// CUDA weight gradient" in docs/kernels.md.
#include "sparse/conv_gradient_block.h"
#include "sparse/conv_gradient_warps.h"
#include "sparse/kernels.h"
#include "sparse/row_walk.h"

namespace gridkit {
namespace {

template <class T, int Side>
__global__ void __launch_bounds__(kTileThreads, 2) tensor_gradient_kernel(const Gradient<T> job) {
  if (has_tensor_cores<T>()) return sum_share<T, Side, TensorGradientWarp<T, Side>>(job);
  sum_share<T, Side, PlainGradientWarp<T, Side>>(job);
}

template <class T, int Side>
__global__ void __launch_bounds__(kTileThreads, 2) plain_gradient_kernel(const Gradient<T> job) {
  sum_share<T, Side, PlainGradientWarp<T, Side>>(job);
}

template <int Side, class T>
void start_tensor(const Context& context, const Gradient<T>& job) {
  start_shares<Side, TensorGradientWarp<T, Side>>(context, tensor_gradient_kernel<T, Side>, job);
}

template <int Side, class T>
void start_plain(const Context& context, const Gradient<T>& job) {
  start_shares<Side, PlainGradientWarp<T, Side>>(context, plain_gradient_kernel<T, Side>, job);
}

// Two stages of 128 channels would not fit an old GPU's shared memory in the wider types.
template <class T>
void start(const Context& context, const Gradient<T>& job, GradientPlan plan) {
  const int side = plan.side;
  require(side == 32 || side == 64 || side == 128, "a tile with a side of 32, 64 or 128");
  if constexpr (kBuiltWithWgmma<T>) {
    if (plan.allow_wgmma && has_wgmma<T>(context)) return start_warpgroups(context, job, side);
  }
  if constexpr (std::is_same_v<T, double>) {
    start_plain<32>(context, job);
  } else {
    if constexpr (std::is_same_v<T, float>) {
      if (!plan.allow_tf32 && side == 32) return start_plain<32>(context, job);
      if (!plan.allow_tf32) return start_plain<64>(context, job);
    } else {
      if (side == 128) return start_tensor<128>(context, job);
    }
    if (side == 32) return start_tensor<32>(context, job);
    start_tensor<64>(context, job);
  }
}

// A thread keeps a chunk of channels, and takes every `down`-th of its share's pairs.
template <class T>
__global__ void __launch_bounds__(kBlockSize, 2)
    depthwise_gradient_kernel(const Gradient<T> job, const RowThreads<T> threads) {
  constexpr int kRun = PairLists::kRun, kInFlight = 4, kShortSum = 128;
  const int number = blockIdx.x / threads.slabs, channel = threads.channel(blockIdx.x);
  const Shares::One share = job.shares.find(number);
  const bool works = threads.row() < threads.down && channel < threads.channels;
  const int64_t own_pairs = works ? int64_t(share.steps(kRun)) * kRun : 0;
  const Pair* list = job.shares.lists.of(share.offset);
  // Most GPUs are slow in float64, so it adds only the short sums.
  Run<double, kChunk<T>> totals{};
  for (int64_t next = threads.row(); next < own_pairs;) {
    Sums<T> sums{};
    for (int done = 0; done < kShortSum && next < own_pairs; done += kInFlight) {
      Chunk<T> features[kInFlight] = {}, gradients[kInFlight] = {};
      Pair pairs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, next += threads.down) {
        const int64_t at = (next / kRun * share.count + share.index) * kRun + next % kRun;
        pairs[i] = next < own_pairs ? list[at] : Pair{-1, -1};
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const auto [source, target] = pairs[i];
        if (!is_index(source, job.sources) || !is_index(target, job.targets)) continue;
        features[i] = job.features.chunk(source, channel);
        gradients[i] = job.gradients.chunk(target, channel);
      }
#pragma unroll
      for (int i = 0; i < kInFlight * kChunk<T>; ++i) {
        const int pair = i / kChunk<T>, e = i % kChunk<T>;
        sums.at[e] += widen(features[pair].at[e]) * widen(gradients[pair].at[e]);
      }
    }
#pragma unroll
    for (int e = 0; e < kChunk<T>; ++e) totals.at[e] += sums.at[e];
  }
  auto& block = *shared_memory<BlockSums<T, 1, double>>();
  block.of_threads[0][threadIdx.x] = totals;
  block.each_channel(threads, [&](int own, const auto& at) {
    double total = 0;
    for (int row = 0; row < threads.down; ++row) total += at(0, row);
    const int64_t weight = number * threads.channels + own;
    if (job.wide != nullptr) job.wide[weight] = Wide<T>(total);
    if (job.narrow != nullptr) job.narrow[weight] = narrow<T>(Wide<T>(total));
  });
}

template <class T>
void start_depthwise(const Context& context, const Gradient<T>& job) {
  const RowThreads<T> threads(job.channels.groups);
  const unsigned blocks = unsigned(job.shares.count() * threads.slabs);
  const LaunchShape shape{blocks, kBlockSize, sizeof(BlockSums<T, 1, double>)};
  launch(context, depthwise_gradient_kernel<T>, shape, job, threads);
}

// Adds the shares of one weight, in their order.
template <class T>
struct AddShares {
  Gradient<T> job;
  FloatArray<T> out;

  __device__ void operator()(int64_t weight) const {
    const int64_t size = job.weights_of_an_offset();
    const int offset = int(weight / size);
    const Shares::Range range = job.shares.of(offset);
    const Wide<T>* own = job.wide + (range.first - offset) * size + weight;
    double total = 0;
#pragma unroll 8
    for (int share = 0; share < range.count; ++share) total += own[share * size];
    out.set(weight, Wide<T>(total));
  }
};

}  // namespace

void conv_weight_gradient(const Context& context, In features, In grad_out, In table, In order,
                          In pairs, Ints plan, Out out) {
  const GradientPlan chosen = GradientPlan::of(plan);
  const Map map(table, order, features.shape[0]);
  const Channels channels = checked_gradient_channels(features, grad_out, map, out);
  require(within(chosen.shares, 0, 1 << 24), "up to 2^24 shares");
  const Shares shares{{pairs, map}, chosen.shares};
  const int groups = channels.depthwise() ? 1 : channels.groups;  // Each starts at a chunk.
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    const FloatArray<T> result(out);
    T *padded_features, *padded_gradients;
    Wide<T>* partials;
    Workspace workspace;
    workspace.reserve(padded_features, ChunkedRows<T>::padding(features, groups));
    workspace.reserve(padded_gradients, ChunkedRows<T>::padding(grad_out, groups));
    workspace.reserve(partials, shares.extra > 0 ? out.size() / map.offsets * shares.count() : 0);
    workspace.allocate(context);
    const Gradient<T> job{shares,
                          channels,
                          ChunkedRows<T>(context, features, groups, padded_features),
                          ChunkedRows<T>(context, grad_out, groups, padded_gradients),
                          map.rows,
                          int32_t(map.columns),
                          shares.extra > 0 ? partials : result.as_wide(),
                          shares.extra > 0 ? nullptr : result.as_narrow()};
    channels.depthwise() ? start_depthwise(context, job) : start(context, job, chosen);
    if (shares.extra > 0) for_each(context, out.size(), AddShares<T>{job, result});
  });
}

}  // namespace gridkit
