// The weight gradient on CUDA: for each offset, features^T @ gradients over its pairs. See "The
// CUDA weight gradient" in docs/kernels.md.
#include "sparse/conv_gradient_warps.h"
#include "sparse/kernels.h"
#include "sparse/pair_shares.h"

namespace gridkit {
namespace {

// Without counted stretches, each offset is one share, and its sums go straight to the output.
template <class T>
struct Gradient {
  Map map;
  Channels channels;
  ChunkedRows<T> features, gradients;
  Stretches stretches;
  int shares;
  // Share s leaves its sums for offset k in partials[s + k]. The shares and the offsets advance
  // together, so no two meet, and those of offset k lie side by side from first_partials[k] on.
  Wide<T>* partials;
  int32_t* first_partials;
  T* out;             // Null if the output is wide,
  Wide<T>* wide_out;  // and this one otherwise.
  int stages;

  GK_SHARED_FN bool is_counted() const { return stretches.pairs != nullptr; }
  GK_SHARED_FN int64_t weights_of_an_offset() const { return channels.in * channels.all_out(); }
};

// A warp counts the pairs of one stretch.
__global__ void count_pairs_kernel(Map map, Stretches stretches) {
  const int stretch = blockIdx.x * (kBlockSize / kWarpSize) + threadIdx.x / kWarpSize;
  int count = 0;
  if (stretch < stretches.total) {
    const int offset = stretches.offset(stretch);
    const int64_t first = stretches.column(stretch) + lane_index();
#pragma unroll 16
    for (int step = 0; step < Stretches::kColumns; step += kWarpSize) {
      count += map.source_or_none(offset, first + step, map.columns) >= 0;
    }
  }
  for (int step = 1; step < kWarpSize; step *= 2) count += shuffle_xor(count, step);
  if (lane_index() == 0 && stretch < stretches.total) stretches.pairs[stretch] = count;
}

// What this block computes. Blocks that read the same rows are neighbours, and meet in the cache.
template <int Side>
struct Tile {
  int out, in, group, share;

  template <class T>
  static unsigned count(const Gradient<T>& job) {
    const int64_t tiles = ceil_div(job.channels.in, Side) * ceil_div(job.channels.out, Side);
    return unsigned(tiles * job.channels.groups * job.shares);
  }

  __device__ explicit Tile(Channels channels) {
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

// Fills the stages from a list of pairs. A thread copies the same chunk of several pairs.
template <class T, int Side>
class Loader {
  using Stage = GradientStage<T, Side>;
  static constexpr int kAcross = Side / kChunk<T>, kDown = kTileThreads / kAcross;
  static constexpr int kRounds = Stage::kPairs / kDown;

 public:
  __device__ Loader(const Gradient<T>& job, const Tile<Side>& tile, PairList& list)
      : job_(job), list_(list) {
    const int row = threadIdx.x / kAcross, part = threadIdx.x % kAcross * kChunk<T>;
    pairs_place_ = kept(row * kRounds * sizeof(Pair));
    stage_place_ = kept(Stage::place(row, part));
    features_ = kept(job.features.channel(tile.group, tile.in + part));
    gradients_ = kept(job.gradients.channel(tile.group, tile.out + part));
    // In one comparison, a row must exist and the chunk must lie inside it.
    sources_end_ = kept(tile.in + part < job.channels.in ? INT32_MAX : 0);
    targets_end_ = kept(tile.out + part < job.channels.out ? INT32_MAX : 0);
  }

  __device__ __forceinline__ void start(Stage& stage) {
    const auto pairs = *at_byte<Run<Pair, kRounds>>(list_.pairs, pairs_place_);
    pairs_place_ += Stage::kPairs * sizeof(Pair);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const auto [source, target] = pairs.at[round];
      feature_copies_[round].start(stage.at(Stage::kFeatures + place(round)),
                                   advanced(features_, source, job_.features.row_bytes),
                                   is_index(source, sources_end_));
      gradient_copies_[round].start(stage.at(Stage::kGradients + place(round)),
                                    advanced(gradients_, target, job_.gradients.row_bytes),
                                    is_index(target, targets_end_));
    }
  }

  __device__ __forceinline__ void finish(Stage& stage) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      feature_copies_[round].finish(stage.at(Stage::kFeatures + place(round)));
      gradient_copies_[round].finish(stage.at(Stage::kGradients + place(round)));
    }
  }

 private:
  __device__ unsigned place(int round) const {
    return stage_place_ + Stage::place(round * kDown, 0);
  }

  const Gradient<T>& job_;
  PairList& list_;
  unsigned pairs_place_, stage_place_;
  const T *features_, *gradients_;
  int32_t sources_end_, targets_end_;
  ChunkCopy feature_copies_[kRounds], gradient_copies_[kRounds];
};

// What lies in shared memory before the stages.
struct Bookkeeping {
  PairList list;
  ShareSearch search;
};

// A block's registers sum one leg of about this many pairs. Tensor cores add 16 at a time, and a
// 16-bit result needs fewer digits. gridkit/sparse/_ops/tiles.py has the larger number too.
template <class T>
constexpr int kLeg = sizeof(T) == 2 ? 32768 : 1024;

// The sums of a later leg are added to those that the same thread has written before.
template <class T, int Side, class Warp>
__device__ __forceinline__ void write_tile(const Gradient<T>& job, const Tile<Side>& tile,
                                           int offset, bool is_later, const Warp& warp,
                                           void* stages) {
  using Exit = TileExit<T, Side, Side>;
  static_assert(sizeof(Exit) <= 2 * sizeof(GradientStage<T, Side>));
  const Channels channels = job.channels;
  const int channel = tile.out + Exit::channel(), count = channels.out - channel;
  const int64_t matrix = job.is_counted() ? tile.share + offset : offset;
  const int64_t first = matrix * job.weights_of_an_offset() + tile.group * channels.out + channel;
  Wide<T>* const wide = job.is_counted() ? job.partials : job.wide_out;
  const bool chunked = is_chunked(job.out, channels.out) && is_chunked(wide, 0);
  static_cast<Exit*>(stages)->pass(warp, [&](int row, Sums<T> sums) {
    if (count <= 0 || tile.in + row >= channels.in) return;
    const int64_t at = first + (tile.in + row) * channels.all_out();
    if (is_later) {
#pragma unroll
      for (int e = 0; e < kChunk<T>; ++e) {
        if (e < count) sums.at[e] += wide != nullptr ? wide[at + e] : widen(job.out[at + e]);
      }
    }
    if (wide != nullptr) return write_sums(wide + at, sums, count, chunked);
    write_sums(job.out + at, sums, count, chunked);
  });
}

template <class T, int Side, class Warp>
__device__ __forceinline__ void sum_share(const Gradient<T>& job) {
  using Stage = GradientStage<T, Side>;
  Bookkeeping* books = shared_memory<Bookkeeping>();
  auto* stages = reinterpret_cast<Stage*>(books + 1);
  const Tile<Side> tile(job.channels);
  const int each = job.stretches.of_an_offset;
  Share share{{tile.share * each, 0}, {(tile.share + 1) * each - 1, Stretches::kColumns}};
  if (job.is_counted()) share = books->search.find(job.stretches, tile.share, job.shares);
  // A pass for each leg.
  for (bool is_later = false; share.next.stretch <= share.end.stretch;) {
    const int offset = job.stretches.offset(share.next.stretch);
    const int end = smaller(share.end.stretch + 1, (offset + 1) * each);
    Warp warp(job.channels.in - tile.in);
    for (int pairs = 0; pairs < kLeg<T> && share.next.stretch < end;) {
      const int steps = books->list.fill<Stage::kPairs>(job.map, job.stretches, share, end);
      pairs += steps * Stage::kPairs;
      Loader<T, Side> loader(job, tile, books->list);
      pipeline(stages, job.stages, steps, loader, [&](Stage& stage) { warp.multiply(stage); });
    }
    write_tile(job, tile, offset, is_later, warp, stages);
    is_later = share.next.stretch < end;
    const bool keeps_the_books = threadIdx.x == 0 && tile.in + tile.out + tile.group == 0;
    if (keeps_the_books && !is_later && share.next.stretch <= share.end.stretch) {
      job.first_partials[offset + 1] = tile.share + offset + 1;
    }
  }
}

template <class T, int Side>
__global__ void __launch_bounds__(kTileThreads, 2) tensor_gradient_kernel(const Gradient<T> job) {
  if (has_tensor_cores<T>()) return sum_share<T, Side, TensorGradientWarp<T, Side>>(job);
  sum_share<T, Side, PlainGradientWarp<T, Side>>(job);
}

template <class T, int Side>
__global__ void __launch_bounds__(kTileThreads, 2) plain_gradient_kernel(const Gradient<T> job) {
  sum_share<T, Side, PlainGradientWarp<T, Side>>(job);
}

// Adds the partial sums of one weight, in their order.
template <class T>
struct AddShares {
  Gradient<T> job;

  __device__ void operator()(int64_t weight) const {
    const int64_t size = job.weights_of_an_offset();
    const int offset = int(weight / size), next = offset + 1;
    const int first = offset == 0 ? 0 : job.first_partials[offset];
    const int end = next == job.map.offsets ? job.shares + offset : job.first_partials[next];
    const Wide<T>* own = job.partials + (weight - offset * size);
    Wide<T> sum = 0;
#pragma unroll 8
    for (int partial = first; partial < end; ++partial) sum += own[partial * size];
    if (job.out != nullptr) job.out[weight] = narrow<T>(sum);
    if (job.wide_out != nullptr) job.wide_out[weight] = sum;
  }
};

template <int Side, class T>
void start(const Context& context, void (*kernel)(Gradient<T>), Gradient<T> job) {
  job.stages = stages_that_fit(context, Side, sizeof(GradientStage<T, Side>), sizeof(Bookkeeping));
  const size_t bytes = sizeof(Bookkeeping) + job.stages * sizeof(GradientStage<T, Side>);
  if (job.is_counted()) {
    const unsigned blocks = unsigned(ceil_div(job.stretches.total, kBlockSize / kWarpSize));
    launch(context, count_pairs_kernel, {blocks}, job.map, job.stretches);
  }
  launch(context, kernel, {Tile<Side>::count(job), kTileThreads, bytes}, job);
  if (job.is_counted()) {
    for_each(context, job.map.offsets * job.weights_of_an_offset(), AddShares<T>{job});
  }
}

// Two stages of 128 channels would not fit an old GPU's shared memory in the wider types.
template <class T>
void start_with_side(const Context& context, const Gradient<T>& job, int side, bool allow_tf32) {
  if constexpr (std::is_same_v<T, double>) {
    start<32>(context, plain_gradient_kernel<T, 32>, job);
  } else {
    if constexpr (std::is_same_v<T, float>) {
      if (!allow_tf32 && side == 32) return start<32>(context, plain_gradient_kernel<T, 32>, job);
      if (!allow_tf32) return start<64>(context, plain_gradient_kernel<T, 64>, job);
    } else {
      if (side == 128) return start<128>(context, tensor_gradient_kernel<T, 128>, job);
    }
    if (side == 32) return start<32>(context, tensor_gradient_kernel<T, 32>, job);
    start<64>(context, tensor_gradient_kernel<T, 64>, job);
  }
}

// A block takes 32 channels of one offset and one run of columns. Its warps divide the columns.
template <class T>
__global__ void depthwise_gradient_kernel(WeightGradient<T> op) {
  constexpr int kWarps = kBlockSize / kWarpSize;
  const unsigned across = (op.channels.groups + kWarpSize - 1) / kWarpSize;
  const int channel = blockIdx.x % across * kWarpSize + threadIdx.x % kWarpSize;
  const int offset = blockIdx.x / across % op.map.offsets;
  const int split = blockIdx.x / across / op.map.offsets, warp = threadIdx.x / kWarpSize;
  const bool active = channel < op.channels.groups;
  const int64_t end = active ? op.map.split_begin(split + 1, op.splits) : 0;
  // Most GPUs are slow in float64, so it adds only the sums of 128 columns each.
  double total = 0;
  for (int64_t column = op.map.split_begin(split, op.splits) + warp; column < end;) {
    Wide<T> sum = 0;
    for (const int64_t stop = smaller(end, column + 128 * kWarps); column < stop;
         column += kWarps) {
      const int32_t row = op.map.source(offset, column);
      if (row < 0) continue;
      sum += widen(*op.input_row(row, channel)) *
             widen(*op.gradient_row(op.map.target(column), channel));
    }
    total += sum;
  }
  double* totals = shared_memory<double>();
  totals[threadIdx.x] = total;
  __syncthreads();
  if (warp != 0 || !active) return;
  for (int other = 1; other < kWarps; ++other) total += totals[other * kWarpSize + threadIdx.x];
  *op.partial_row(split, offset, 0, channel) = Wide<T>(total);
}

template <class T>
void depthwise_gradient(const Context& context, In features, In grad_out, const Map& map,
                        int shares, Out out) {
  const Array runs = room_for_runs(context, shares, features, out);
  const WeightGradient<T> op(features, grad_out, map, runs);
  const int64_t blocks = ceil_div(op.channels.groups, kWarpSize) * map.offsets * op.splits;
  const LaunchShape shape{unsigned(blocks), kBlockSize, kBlockSize * sizeof(double)};
  launch(context, depthwise_gradient_kernel<T>, shape, op);
  if (runs.address == out.address) return;
  with_float_type(out, [&](auto zero) {
    for_each(context, out.size(), SumPartials<decltype(zero)>(runs, out));
  });
}

}  // namespace

void conv_weight_gradient(const Context& context, In features, In grad_out, In table, In order,
                          Ints plan, Out out) {
  const GradientPlan chosen = GradientPlan::of(plan);
  const int tile = chosen.side, shares = chosen.shares;
  const Map map(table, order, features.shape[0]);
  const Channels channels = checked_gradient_channels(features, grad_out, map, out);
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    if (channels.depthwise()) {
      return depthwise_gradient<T>(context, features, grad_out, map, shares, out);
    }
    require(tile == 32 || tile == 64 || tile == 128, "a tile with a side of 32, 64 or 128");
    Stretches stretches(map, nullptr);
    T *padded_features, *padded_gradients;
    Wide<T>* partials = nullptr;
    Workspace workspace;
    workspace.reserve(padded_features, ChunkedRows<T>::padding(features, channels.groups));
    workspace.reserve(padded_gradients, ChunkedRows<T>::padding(grad_out, channels.groups));
    if (shares > 0) {
      workspace.reserve(stretches.pairs, stretches.total + map.offsets);
      workspace.reserve(partials, (int64_t(shares) + map.offsets - 1) * (out.size() / map.offsets));
    }
    workspace.allocate(context);
    const bool is_wide = out.dtype == dtype_of<Wide<T>>();
    const Gradient<T> job{map,
                          channels,
                          ChunkedRows<T>(context, features, channels.groups, padded_features),
                          ChunkedRows<T>(context, grad_out, channels.groups, padded_gradients),
                          stretches,
                          shares > 0 ? shares : map.offsets,
                          partials,
                          shares > 0 ? stretches.pairs + stretches.total : nullptr,
                          is_wide ? nullptr : out.data<T>(),
                          is_wide ? out.data<Wide<T>>() : nullptr,
                          0};
    start_with_side(context, job, tile, chosen.allow_tf32);
  });
}

}  // namespace gridkit
