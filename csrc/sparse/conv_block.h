// What a block of a CUDA convolution does, however its warps multiply.
#pragma once

#include "common/arrivals.h"
#include "sparse/conv_loader.h"

namespace gridkit {

// Each share leaves its sums in memory. The block that is last to do so gets true, and has them all
// in its registers, added in the order of the shares.
template <class T, int Width, class Warp>
__device__ __forceinline__ bool gather_shares(const Forward<T>& job, const ForwardTile<Width>& tile,
                                              Warp& warp, Bookkeeping& books) {
  using Quad = Run<Wide<T>, 4>;
  constexpr int kOfAShare = Warp::kQuads * Warp::kThreads;
  const unsigned in_a_row = (job.op.channels.out + Width - 1) / Width * job.op.channels.groups;
  const int64_t number = tile.column / kTileRows * in_a_row + blockIdx.x % in_a_row;
  Quad* quads =
      reinterpret_cast<Quad*>(job.partials) + number * tile.shares * kOfAShare + threadIdx.x;
#pragma unroll
  for (int q = 0; q < Warp::kQuads; ++q) {
    const Wide<T>* own = warp.quad(q);
    quads[tile.share * kOfAShare + q * Warp::kThreads] = {{own[0], own[1], own[2], own[3]}};
  }
  if (!arrives_last(job.arrivals + number, tile.shares, books.is_last)) return false;
  // A few quads at a time, or the loads in flight would take as many registers as the sums.
  constexpr int kBatch = Warp::kQuads % 8 == 0 && sizeof(Quad) == 16 ? 8 : 4;
#pragma unroll
  for (int first = 0; first < Warp::kQuads; first += kBatch) {
    Quad totals[kBatch] = {};
#pragma unroll 1
    for (int share = 0; share < tile.shares; ++share) {
#pragma unroll
      for (int q = 0; q < kBatch; ++q) {
        const Quad other = quads[share * kOfAShare + (first + q) * Warp::kThreads];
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
__device__ __forceinline__ void write_tile(const Forward<T>& job, const ForwardTile<Width>& tile,
                                           const Warp& warp, const int32_t* targets,
                                           Factors<T, Width>& factors) {
  using Exit = TileExit<T, kTileRows, int(round_up(Width, 32)), Warp>;
  static_assert(sizeof factors <= kOffsetBatch * sizeof(Sources));
  const Channels channels = job.op.channels;
  const Tail<T>& tail = job.op.tail;
  const int64_t first = int64_t(tile.group) * channels.out + tile.channel;
  if (const int c = threadIdx.x; c < Width) {
    const bool is_used = tail.any && c < tile.channels;
    const Affine<Wide<T>> affine = is_used ? tail.affine(first + c) : Affine<Wide<T>>{};
    factors.bias[c] = job.op.bias_at(tile.group, tile.channel + c);
    factors.mean[c] = affine.mean, factors.scale[c] = affine.scale, factors.shift[c] = affine.shift;
  }
  const int own = Exit::channel(), count = tile.channels - own;
  const bool chunked = is_chunked(job.op.out, channels.out) && is_chunked(tail.residual, 0);
  Warp::template first_stage<Exit>()->pass(warp, [&](int row, Sums<T> sums) {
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
  using Stage = typename Warp::Stage;
  Stage* stages = Warp::template first_stage<Stage>();
  auto& books = *reinterpret_cast<Bookkeeping*>(stages + job.stages);
  auto* sources = reinterpret_cast<Sources*>(&books + 1);
  const Map& map = job.op.map;
  const ForwardTile<Width> tile(job);
  Warp warp(transposed, tile.channels);
  const int steps_each = (job.terms + Stage::kDepth - 1u) / Stage::kDepth;
  const int all = (map.offsets - tile.share + tile.shares - 1) / tile.shares;
  for (int done = 0; done < all; done += job.offsets_at_once) {
    const OffsetRange range{tile.share + done * tile.shares, tile.shares,
                            smaller(all - done, job.offsets_at_once)};
    const uint32_t offsets = look_up(job, tile.column, range, books, sources);
    const uint32_t own_offsets = warp.own_offsets(books.offsets);
    ForwardLoader<T, Warp> loader(job, tile, range, offsets, books, sources);
    Cursor<Stage::kDepth> cursor{offsets};
    pipeline(warp, stages, job.stages, count_bits(offsets) * steps_each, loader, [&](Stage& stage) {
      warp.multiply(stage, cursor.lanes_with(own_offsets), job.terms - cursor.channel);
      cursor.advance(job.terms);
    });
  }
  if (tile.shares > 1 && !gather_shares(job, tile, warp, books)) return;
  write_tile(job, tile, warp, books.targets, *reinterpret_cast<Factors<T, Width>*>(sources));
}

// Completes the job, and launches a kernel that calls compute_tile. Without a number of stages,
// there are as many as fit.
template <int Width, class Warp, class T>
void start_tiles(const Context& context, void (*kernel)(Forward<T>), Forward<T> job,
                 int stages = 0) {
  using Stage = typename Warp::Stage;
  const int chunks = int(ceil_div(job.op.channels.in, kChunk<T>));
  job.packing = chunks == 1 ? 2 : chunks == 2 ? 1 : 0;
  job.terms = job.packing > 0 ? Stage::kDepth : job.op.channels.in;
  // Where shared memory is scarce, as on a T4, a second block needs it more than the map does.
  const int most = shared_bytes_of_an_sm(context) > 64 << 10 ? 3 * kOffsetBatch : kOffsetBatch;
  job.offsets_at_once = job.op.map.offsets > kOffsetBatch ? most : kOffsetBatch;
  const int map_bytes =
      sizeof(Bookkeeping) + room_for_sources(job.offsets_at_once) * sizeof(Sources);
  job.stages = stages > 0 ? stages : stages_that_fit(context, Width, sizeof(Stage), map_bytes);
  const size_t bytes = job.stages * sizeof(Stage) + map_bytes;
  launch(context, kernel, {ForwardTile<Width>::count(job), Warp::kThreads, bytes}, job);
}

// In conv_sm90a.cu, for a width of 64, 96, 128 or 256.
template <class T>
void start_warpgroups(const Context& context, const Forward<T>& job, int width);

}  // namespace gridkit
