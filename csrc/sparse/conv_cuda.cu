// Sparse convolution on CUDA, as an implicit matrix product. A block keeps a tile of 128 output
// rows in registers while it walks over the offsets that any of them has. See "The CUDA
// convolution" in docs/kernels.md.
#include "common/arrivals.h"
#include "sparse/conv_warps.h"
#include "sparse/kernels.h"

namespace gridkit {
namespace {

static_assert(kTileRows == kTileThreads, "each thread looks up one row");

template <class T>
struct Forward {
  Conv<T> op;
  ChunkedRows<T> features;
  ChunkedWeight<T> weight;
  // The offsets of the first `shared_rows` columns are divided among `shares` blocks. Each such
  // tile has room for the sums of each share, and a count of those that have arrived.
  Wide<T>* partials;
  int64_t* arrivals;
  int shares, shared_rows;
  int stages, offsets_at_once;
};

// What this block computes. The tiles that are shared come first.
template <int Width>
struct Tile {
  int64_t column;
  int group, channel;
  int share, shares;

  template <class T>
  static unsigned count(const Forward<T>& job) {
    const int64_t down = ceil_div(job.op.map.columns, kTileRows) +
                         ceil_div(job.shared_rows, kTileRows) * (job.shares - 1);
    return unsigned(down * job.op.channels.groups * ceil_div(job.op.channels.out, Width));
  }

  template <class T>
  __device__ explicit Tile(const Forward<T>& job) {
    const unsigned across = (job.op.channels.out + Width - 1) / Width;
    channel = blockIdx.x % across * Width;
    group = blockIdx.x / across % job.op.channels.groups;
    const unsigned down = blockIdx.x / across / job.op.channels.groups;
    const unsigned shared = (job.shared_rows + kTileRows - 1u) / kTileRows;
    const bool is_shared = down < shared * job.shares;
    shares = is_shared ? job.shares : 1;
    share = down % shares;
    column = int64_t(is_shared ? down / shares : down - shared * (job.shares - 1)) * kTileRows;
  }
};

// The input rows of a tile at one offset. For each warp they lie as its threads copy them: the
// first row of each of its four bundles, then the second, and so on.
struct Sources {
  Run<int32_t, 4> rows[kTileWarps][kBundleRows];
};

// What lies in shared memory after the stages, and before the sources.
struct alignas(16) Bookkeeping {
  int32_t targets[kTileRows];  // The output row of each column, or -1.
  uint32_t offsets[kBundles];  // A bit for each of the sources that a bundle has.
  bool is_last;                // Of the tile's shares.
};

constexpr int kOffsetBatch = 9;  // Whose entries a thread has in flight at once.

// The offsets that are in shared memory together.
struct OffsetRange {
  int first, step, count;
};

// Copies them there, and returns a bit for each that the tile has.
__device__ __forceinline__ uint32_t look_up(const Map& map, int64_t column, OffsetRange range,
                                            Bookkeeping& books, Sources* sources) {
  const unsigned lane = lane_index(), warp = threadIdx.x / kWarpSize;
  const int count = column < map.columns ? range.count : 0;
  const int32_t* entry = map.table + range.first * map.columns + column;
  uint32_t offsets = 0;
#pragma unroll 1
  for (int batch = 0; batch < range.count; batch += kOffsetBatch) {
    int32_t rows[kOffsetBatch];
#pragma unroll
    for (int i = 0; i < kOffsetBatch; ++i, entry += range.step * map.columns) {
      rows[i] = batch + i < count ? map.row_or_none(*entry) : -1;
    }
#pragma unroll
    for (int i = 0; i < kOffsetBatch; ++i) {
      sources[batch + i].rows[warp][lane % kBundleRows].at[lane / kBundleRows] = rows[i];
      offsets |= uint32_t(rows[i] >= 0) << (batch + i);
    }
  }
  for (int step = 1; step < kBundleRows; step *= 2) offsets |= shuffle_xor(offsets, step);
  if (lane % kBundleRows == 0) books.offsets[threadIdx.x / kBundleRows] = offsets;
  __syncthreads();
  offsets = books.offsets[lane % kBundles];
  for (int step = 1; step < kBundles; step *= 2) offsets |= shuffle_xor(offsets, step);
  return known_uniform(offsets);
}

// Steps through the input channels of each offset in a set.
template <class T>
struct Cursor {
  uint32_t offsets;
  int channel = 0;

  // A bit for each lane whose own set has the present offset.
  __device__ uint32_t lanes_with(uint32_t own) const {
    return ballot(own & offsets & (0 - offsets));
  }

  __device__ void advance(int channels) {
    channel += kStageDepth<T>;
    if (channel >= channels) channel = 0, offsets &= offsets - 1;
  }
};

// Fills the stages. A warp copies a whole bundle with one instruction, a chunk for each lane.
template <class T, int Width>
class Loader {
  using Stage = ForwardStage<T, Width>;

 public:
  __device__ Loader(const Forward<T>& job, const Tile<Width>& tile, OffsetRange range,
                    uint32_t offsets, const Bookkeeping& books, Sources* sources)
      : job_(job),
        first_matrix_(job.weight.first_offset + range.first * job.weight.offset_step),
        matrix_step_(range.step * job.weight.offset_step),
        sources_(sources),
        cursor_{offsets} {
    const unsigned warp = threadIdx.x / kWarpSize, row = threadIdx.x / 4;
    const unsigned part = threadIdx.x % 4 * kChunk<T>;
    own_offsets_ = books.offsets[warp * 4 + lane_index() % 4];
    sources_place_ = kept(row * sizeof(Run<int32_t, 4>));
    features_place_ = kept(Stage::place(warp * kWarpSize + row % kBundleRows, part));
    features_ = kept(job.features.channel(tile.group, part));
    features_depth_ = kept(job.op.channels.in - part);

    const ChunkedWeight<T>& weight = job.weight;
    const int depth = weight.transposed ? part : row % kStageDepth<T>;
    const int channel = tile.channel + (weight.transposed ? row : row - depth + part);
    const T* first = weight.data + tile.group * weight.group_stride;
    weights_place_ = kept(Stage::place(kTileRows + row, part));
    weights_ =
        kept(advanced(advanced(first, depth, weight.depth_bytes), channel, weight.column_bytes));
    weights_depth_ = kept(job.op.channels.in - depth);
    weights_width_ = kept(job.op.channels.out - channel);
  }

  __device__ __forceinline__ void start(Stage& stage) {
    const int offset = trailing_zeros(cursor_.offsets), channel = cursor_.channel;
    const uint32_t bundles = cursor_.lanes_with(own_offsets_);
    const auto rows = *at_byte<Run<int32_t, 4>>(sources_ + offset, sources_place_);
    const T* from = advanced(features_, channel, sizeof(T));
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      if (!(bundles & 1 << b)) continue;
      feature_copies_[b].start(features(stage, b),
                               advanced(from, rows.at[b], job_.features.row_bytes),
                               rows.at[b] >= 0 && channel < features_depth_);
    }
    const ChunkedWeight<T>& weight = job_.weight;
    from = advanced(weights_, first_matrix_ + offset * matrix_step_, weight.offset_bytes);
    from = advanced(from, channel, weight.depth_bytes);
#pragma unroll
    for (int round = 0; round < Width / 32; ++round) {
      weight_copies_[round].start(weights(stage, round),
                                  advanced(from, round * 32, weight.column_bytes),
                                  channel < weights_depth_ && round * 32 < weights_width_);
    }
    cursor_.advance(job_.op.channels.in);
  }

  __device__ __forceinline__ void finish(Stage& stage) const {
#pragma unroll
    for (int b = 0; b < 4; ++b) feature_copies_[b].finish(features(stage, b));
#pragma unroll
    for (int round = 0; round < Width / 32; ++round) {
      weight_copies_[round].finish(weights(stage, round));
    }
  }

 private:
  __device__ T* features(Stage& stage, int bundle) const {
    return stage.at(features_place_ + bundle * Stage::kBundleBytes);
  }

  __device__ T* weights(Stage& stage, int round) const {
    return stage.at(weights_place_ + round * kTileWarps * Stage::kBundleBytes);
  }

  const Forward<T>& job_;
  const int first_matrix_, matrix_step_;  // Of the weight, for the range's offsets.
  Sources* const sources_;
  Cursor<T> cursor_;
  uint32_t own_offsets_;  // Lane b has those of the b-th bundle that this warp copies.
  unsigned sources_place_, features_place_, weights_place_;
  // This thread's chunks in the first step, and the channels from there to the tensors' ends.
  const T *features_, *weights_;
  int features_depth_, weights_depth_, weights_width_;
  ChunkCopy feature_copies_[4], weight_copies_[Width / 32];
};

// Each share leaves its sums in memory. The block that is last to do so gets true, and has them all
// in its registers, added in the order of the shares.
template <class T, int Width, class Warp>
__device__ __forceinline__ bool gather_shares(const Forward<T>& job, const Tile<Width>& tile,
                                              Warp& warp, Bookkeeping& books) {
  using Quad = Run<Wide<T>, 4>;
  constexpr int kOfAShare = Warp::kQuads * kTileThreads;
  const unsigned in_a_row = (job.op.channels.out + Width - 1) / Width * job.op.channels.groups;
  const int64_t number = tile.column / kTileRows * in_a_row + blockIdx.x % in_a_row;
  Quad* quads =
      reinterpret_cast<Quad*>(job.partials) + number * tile.shares * kOfAShare + threadIdx.x;
#pragma unroll
  for (int q = 0; q < Warp::kQuads; ++q) {
    const Wide<T>* own = warp.quad(q);
    quads[tile.share * kOfAShare + q * kTileThreads] = {{own[0], own[1], own[2], own[3]}};
  }
  if (!arrives_last(job.arrivals + number, tile.shares, books.is_last)) return false;
  // A few quads at a time, or the loads in flight would take as many registers as the sums.
  constexpr int kBatch = 128 / sizeof(Quad);
#pragma unroll
  for (int first = 0; first < Warp::kQuads; first += kBatch) {
    Quad totals[kBatch] = {};
#pragma unroll 1
    for (int share = 0; share < tile.shares; ++share) {
#pragma unroll
      for (int q = 0; q < kBatch; ++q) {
        const Quad other = quads[share * kOfAShare + (first + q) * kTileThreads];
#pragma unroll
        for (int e = 0; e < 4; ++e) totals[q].at[e] += other.at[e];
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kBatch; ++i) warp.quad(first + i / 4)[i % 4] = totals[i / 4].at[i % 4];
  }
  return true;
}

// What the exit applies to each channel. It takes the place of the sources, and so no registers.
template <class T, int Width>
struct Factors {
  alignas(16) Wide<T> bias[Width], mean[Width], scale[Width], shift[Width];
};

template <class T, int Width, class Warp>
__device__ __forceinline__ void write_tile(const Forward<T>& job, const Tile<Width>& tile,
                                           const Warp& warp, const int32_t* targets,
                                           Factors<T, Width>& factors) {
  using Exit = TileExit<T, kTileRows, Width>;
  static_assert(sizeof(Exit) <= 2 * sizeof(ForwardStage<T, Width>));
  static_assert(sizeof factors <= kOffsetBatch * sizeof(Sources));
  const Channels channels = job.op.channels;
  const Tail<T>& tail = job.op.tail;
  const int64_t first = int64_t(tile.group) * channels.out + tile.channel;
  if (const int c = threadIdx.x; c < Width) {
    const bool is_used = tail.any && tile.channel + c < channels.out;
    const Affine<Wide<T>> affine = is_used ? tail.affine(first + c) : Affine<Wide<T>>{};
    factors.bias[c] = job.op.bias_at(tile.group, tile.channel + c);
    factors.mean[c] = affine.mean, factors.scale[c] = affine.scale, factors.shift[c] = affine.shift;
  }
  const int own = Exit::channel(), count = channels.out - tile.channel - own;
  const bool chunked = is_chunked(job.op.out, channels.out) && is_chunked(tail.residual, 0);
  shared_memory<Exit>()->pass(warp, [&](int row, Sums<T> sums) {
    if (count <= 0 || targets[row] < 0) return;
    const int64_t at = targets[row] * channels.all_out() + first + own;
    const auto bias = Sums<T>::read(factors.bias + own);
#pragma unroll
    for (int e = 0; e < kChunk<T>; ++e) sums.at[e] += bias.at[e];
    if (tail.any) {
      const auto mean = Sums<T>::read(factors.mean + own),
                 scale = Sums<T>::read(factors.scale + own),
                 shift = Sums<T>::read(factors.shift + own);
      const bool adds = tail.residual != nullptr;
      const auto residual = adds ? read_wide(tail.residual + at, count, chunked) : Sums<T>{};
#pragma unroll
      for (int e = 0; e < kChunk<T>; ++e) {
        const Affine<Wide<T>> affine{mean.at[e], scale.at[e], shift.at[e]};
        sums.at[e] = tail.output(widen(narrow<T>(sums.at[e])), affine, adds, residual.at[e]);
      }
    }
    write_sums(job.op.out + at, sums, count, chunked);
  });
}

template <class T, int Width, class Warp>
__device__ __forceinline__ void compute_tile(const Forward<T>& job, bool transposed) {
  using Stage = ForwardStage<T, Width>;
  Stage* stages = shared_memory<Stage>();
  auto& books = *reinterpret_cast<Bookkeeping*>(stages + job.stages);
  auto* sources = reinterpret_cast<Sources*>(&books + 1);
  const Map& map = job.op.map;
  const Tile<Width> tile(job);
  const int64_t column = tile.column + threadIdx.x;
  books.targets[threadIdx.x] = column < map.columns ? map.target(column) : -1;

  Warp warp(transposed, job.op.channels.out - tile.channel);
  const int in = job.op.channels.in, steps_each = (in + kStageDepth<T> - 1u) / kStageDepth<T>;
  const int all = (map.offsets - tile.share + tile.shares - 1) / tile.shares;
  for (int done = 0; done < all; done += job.offsets_at_once) {
    const OffsetRange range{tile.share + done * tile.shares, tile.shares,
                            smaller(all - done, job.offsets_at_once)};
    const uint32_t offsets = look_up(map, column, range, books, sources);
    const uint32_t own_offsets = warp.own_offsets(books.offsets);
    Loader<T, Width> loader(job, tile, range, offsets, books, sources);
    Cursor<T> cursor{offsets};
    pipeline(stages, job.stages, count_bits(offsets) * steps_each, loader, [&](Stage& stage) {
      warp.multiply(stage, cursor.lanes_with(own_offsets), in - cursor.channel);
      cursor.advance(in);
    });
  }
  if (tile.shares > 1 && !gather_shares(job, tile, warp, books)) return;
  write_tile(job, tile, warp, books.targets, *reinterpret_cast<Factors<T, Width>*>(sources));
}

template <class T, int Width>
__global__ void __launch_bounds__(kTileThreads, 2) tensor_forward_kernel(const Forward<T> job) {
  if (has_tensor_cores<T>()) {
    compute_tile<T, Width, TensorWarp<T, Width>>(job, job.weight.transposed);
  } else {
    compute_tile<T, Width, PlainWarp<T, Width>>(job, job.weight.transposed);
  }
}

// Compiled for each direction of the weights, which saves moving them between registers.
template <class T, int Width, bool Transposed>
__global__ void __launch_bounds__(kTileThreads, 2) plain_forward_kernel(const Forward<T> job) {
  compute_tile<T, Width, PlainWarp<T, Width>>(job, Transposed);
}

template <int Width, class T>
void start(const Context& context, void (*kernel)(Forward<T>), Forward<T> job) {
  // Where shared memory is scarce, as on a T4, a second block needs it more than the map does.
  const int most = shared_bytes_of_an_sm(context) > 64 << 10 ? 3 * kOffsetBatch : kOffsetBatch;
  job.offsets_at_once =
      smaller<int>(most, ceil_div(job.op.map.offsets, kOffsetBatch) * kOffsetBatch);
  const int map_bytes = sizeof(Bookkeeping) + job.offsets_at_once * sizeof(Sources);
  job.stages = stages_that_fit(context, Width, sizeof(ForwardStage<T, Width>), map_bytes);
  const size_t bytes = job.stages * sizeof(ForwardStage<T, Width>) + map_bytes;
  launch(context, kernel, {Tile<Width>::count(job), kTileThreads, bytes}, job);
}

template <int Width, class T>
void start_plain(const Context& context, const Forward<T>& job) {
  const auto kernel = job.weight.transposed ? plain_forward_kernel<T, Width, true>
                                            : plain_forward_kernel<T, Width, false>;
  start<Width>(context, kernel, job);
}

// The plain kernels are limited by their arithmetic, and would gain nothing from wider tiles.
template <class T>
int widest_tile(bool allow_tf32) {
  return sizeof(T) == 8 ? 32 : sizeof(T) == 4 && !allow_tf32 ? 64 : 128;
}

template <class T>
void start_with_width(const Context& context, const Forward<T>& job, int width, bool allow_tf32) {
  if constexpr (std::is_same_v<T, double>) {
    start_plain<32>(context, job);
  } else {
    if constexpr (std::is_same_v<T, float>) {
      if (!allow_tf32 && width == 32) return start_plain<32>(context, job);
      if (!allow_tf32) return start_plain<64>(context, job);
    }
    if (width == 32) return start<32>(context, tensor_forward_kernel<T, 32>, job);
    if (width == 64) return start<64>(context, tensor_forward_kernel<T, 64>, job);
    start<128>(context, tensor_forward_kernel<T, 128>, job);
  }
}

}  // namespace

void conv_forward(const Context& context, In features, In weight, Ints strides, In bias, In table,
                  In order, In mean, In variance, In gain, In shift, double eps, In residual,
                  bool relu, Ints plan, Out out) {
  const Map map(table, order, features.shape[0]);
  const TailArguments tail{mean, variance, gain, shift, eps, residual, relu};
  const Channels channels = checked_channels(features, weight, bias, map, tail, out);
  if (channels.depthwise()) return depthwise_forward(context, features, weight, bias, map, out);
  const ForwardPlan chosen = ForwardPlan::of(plan);
  const int tile = chosen.width, shares = chosen.shares;
  const int64_t shared_rows = chosen.shared_rows;
  require(tile == 32 || tile == 64 || tile == 128, "a tile of 32, 64 or 128 channels");
  const bool whole_tiles = shared_rows % kTileRows == 0 && is_index(shared_rows, map.columns);
  require(within(shares, 1, smaller(map.offsets, kMostArrivals)) &&
              (whole_tiles || shared_rows == map.columns),
          "1 to K shares of whole tiles");
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    const Conv<T> op(features, weight, WeightStrides::of(strides), bias, map, Tail<T>(tail, out),
                     out);
    const int width = smaller(tile, widest_tile<T>(chosen.allow_tf32));
    const int64_t shared_tiles =
        ceil_div(shared_rows, kTileRows) * channels.groups * ceil_div(channels.out, width);
    T *padded_features, *padded_weight;
    Wide<T>* partials;
    int64_t* arrivals;
    Workspace workspace;
    workspace.reserve(padded_features, ChunkedRows<T>::padding(features, channels.groups));
    workspace.reserve(padded_weight, ChunkedWeight<T>::padding(op));
    workspace.reserve(partials, shared_tiles * shares * kTileRows * width);
    workspace.reserve(arrivals, shared_tiles);
    workspace.allocate(context);
    const ChunkedRows<T> rows(context, features, channels.groups, padded_features);
    const ChunkedWeight<T> weights(context, op, padded_weight);
    const Forward<T> job{op, rows, weights, partials, arrivals, shares, int(shared_rows), 0, 0};
    start_with_width(context, job, width, chosen.allow_tf32);
  });
}

}  // namespace gridkit
