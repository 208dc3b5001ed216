// Sparse convolution on the CPU. A task owns a tile of output rows, which stays in cache. For each
// offset, the tile's pairs go through a register kernel that reads the input rows where they lie.
#include "sparse/conv_cpu.h"

#include <algorithm>
#include <numeric>

#include "sparse/conv_amx_cpu.h"
#include "sparse/conv_zeros_cpu.h"
#include "sparse/kernels.h"
#include "sparse/norm_cpu.h"

namespace gridkit {
namespace {

// 16-bit rows are widened this many at a time. Every kRowsOf divides it.
constexpr int kStaged = 24;
// Input rows are fetched this many pairs before their use.
constexpr int kAhead = 12;

// One offset's weights for one block of columns.
template <class A>
struct Panel {
  const A* values;
  int64_t stride, depth;
};

// tile[slots[r]] += in[sources[r]] @ panel, for R rows.
template <int V, int R, class X, class A>
GK_SHARED_FN void multiply_rows(const X* in, int64_t in_stride, const int32_t* sources,
                                const int32_t* slots, Panel<A> panel, A* tile) {
  using S = Simd<A>;
  const X* rows[R];
  typename S::Vector sums[R][V];
  GK_UNROLL
  for (int r = 0; r < R; ++r) {
    rows[r] = in + sources[r] * in_stride;
    GK_UNROLL
    for (int v = 0; v < V; ++v) sums[r][v] = typename S::Vector{};
  }
  const A* weight = panel.values;
  for (int64_t c = 0; c < panel.depth;) {
    // A cache line of each coming row at a time, as a burst of prefetches stalls.
    GK_UNROLL
    for (int r = 0; r < R; ++r) __builtin_prefetch(in + sources[kAhead + r] * in_stride + c);
    const int64_t end = smaller(c + kLine<A>, panel.depth);
    do {
      typename S::Vector w[V];
      GK_UNROLL
      for (int v = 0; v < V; ++v) w[v] = S::load(weight + v * S::kLanes);
      GK_UNROLL
      for (int r = 0; r < R; ++r) {
        GK_UNROLL
        for (int v = 0; v < V; ++v) sums[r][v] = S::multiply_add(rows[r][c], w[v], sums[r][v]);
      }
      weight += panel.stride;
    } while (++c < end);
  }
  // Added last, so that no product waits for the tile.
  GK_UNROLL
  for (int r = 0; r < R; ++r) {
    A* to = tile + int64_t(slots[r]) * V * S::kLanes;
    GK_UNROLL
    for (int v = 0; v < V; ++v)
      S::store(to + v * S::kLanes, S::load(to + v * S::kLanes) + sums[r][v]);
  }
}

// Both lists go on for kRowsOf<V> entries that may be computed, and sources for kAhead more.
template <int V, class X, class A>
__attribute__((noinline)) void multiply_pairs(const X* in, int64_t in_stride,
                                              const int32_t* sources, const int32_t* slots,
                                              int count, Panel<A> panel, A* tile) {
  constexpr int R = kRowsOf<V>;
  int p = 0;
  for (int r = 0; r < kAhead; ++r) prefetch_row(in + sources[r] * in_stride, panel.depth);
  for (; p + R / 2 < count; p += R) {
    multiply_rows<V, R>(in, in_stride, sources + p, slots + p, panel, tile);
  }
  if (p < count) multiply_rows<V, R / 2>(in, in_stride, sources + p, slots + p, panel, tile);
}

// The same, a row at a time and without its zeros. The panel is packed, and at most kTerms deep.
template <int V>
__attribute__((noinline)) void multiply_nonzero(const float* in, int64_t in_stride,
                                                const int32_t* sources, const int32_t* slots,
                                                int count, Panel<float> panel, float* tile) {
  constexpr int kRowsAhead = 6;
  const int depth = int(panel.depth);
  for (int r = 0; r < kRowsAhead; ++r) prefetch_row(in + sources[r] * in_stride, depth);
  uint64_t coming = nonzero_bits(in + sources[0] * in_stride, depth);
  for (int p = 0; p < count; ++p) {
    // Found a row early, so that the loop over them need not wait.
    const uint64_t terms = coming;
    coming = nonzero_bits(in + sources[p + 1] * in_stride, depth);
    float* to = tile + int64_t(slots[p]) * V * Simd<float>::kLanes;
    prefetch_row(in + sources[p + kRowsAhead] * in_stride, depth);
    add_terms<V, 1>(terms, in + sources[p] * in_stride, panel.values, to);
  }
}

template <class T, Products kProducts>
class Forward {
 public:
  using A = Wide<T>;
  using S = Simd<A>;

  explicit Forward(const Conv<T>& op)
      : op_(op),
        tail_(op.tail, op.tail.any ? op.channels.all_out() : 0),
        blocks_(op.channels.out),
        packs_(!kInPlace || op.is_transposed() || op.map.columns > kFewRows ||
               op.channels.out != blocks_.padded_total()),
        packed_(
            scratch<A>(packs_ * int64_t(op.channels.groups) * blocks_.padded_total() * depth())) {}

  // False, with nothing written, if zeros were to be skipped and a weight is not finite.
  bool run(const Context& context) {
    const int64_t parts = int64_t(op_.channels.groups) * blocks_.count();
    const int64_t weights = depth() * op_.channels.all_out();
    std::atomic<bool> usable{true};
    const int64_t panels = packs_ * parts * op_.map.offsets;
    const int64_t panel_cost = larger<int64_t>(1, weights / 4 / larger<int64_t>(1, panels));
    parallel_ranges(context, panels, panel_cost, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin / op_.map.offsets; part * op_.map.offsets < end; ++part) {
        const int group = int(part / blocks_.count()), block = int(part % blocks_.count());
        const int64_t first = part * op_.map.offsets;
        for (int64_t at = larger(begin, first); at < smaller(end, first + op_.map.offsets); ++at) {
          pack(group, block, int(at - first));
          if constexpr (kProducts == Products::nonzero) {
            const A* values = packed(group, block, at - first);
            if (!all_finite(values, steps() * blocks_.padded(block))) usable = false;
          }
        }
      }
    });
    if (!usable) return false;
    const int threads = threads_for(context, op_.map.columns * (weights / 256 + 1));
    // A row's sum does not depend on its tile, so the tiles may suit the threads.
    const int64_t tiles = ceil_div(ceil_div(op_.map.columns, tile_rows()), threads) * threads;
    // All tiles for some columns come first, which keeps their weights in cache.
    parallel_tasks(threads, tiles * ceil_div(parts, kTogether), [&](int64_t task) {
      const int64_t first = task / tiles * kTogether,
                    begin = op_.map.split_begin(task % tiles, tiles);
      const int rows = int(op_.map.split_begin(task % tiles + 1, tiles) - begin);
      for (int64_t part = first; part < smaller(parts, first + kTogether); ++part) {
        compute(begin, rows, int(part / blocks_.count()), int(part % blocks_.count()));
      }
    });
    return true;
  }

 private:
  static constexpr bool kInPlace = std::is_same_v<T, A>;
  static constexpr bool kAmx = kProducts == Products::amx;
  static constexpr bool kPaired = kAmx || kProducts == Products::paired;
  static constexpr int kTile = 1024;
  // A row at a time has registers to spare, and finds its terms once for all its vectors.
  static constexpr int kVectors = kProducts == Products::nonzero ? 8 : kMaxVectors;
  // The most columns for which a tile has all kTile rows. Wider tiles would not stay in cache.
  static constexpr int kTileWidth = smaller(kVectors * kVectorBytes, 256) / sizeof(A);
  // Narrow blocks of columns share a task, and so the input rows that it has in cache.
  static constexpr int kTogether = 256 / (kTileWidth * sizeof(A));

  int tile_rows() const { return blocks_.widest() > kTileWidth ? kTile / 2 : kTile; }

  // The rows of one offset's packed weights: one for each input channel, or for each two.
  int64_t steps() const { return op_.channels.in / (kPaired ? 2 : 1); }
  // AMX takes a whole matrix of them at a time.
  int64_t padded_steps() const { return kAmx ? ceil_div(steps(), S::kLanes) * S::kLanes : steps(); }
  int64_t depth() const { return op_.map.offsets * padded_steps(); }

  // One offset's weights for one block of columns are contiguous, and stay in the first cache.
  A* packed(int group, int block, int64_t offset) const {
    const int64_t column = int64_t(group) * blocks_.padded_total() + blocks_.begin(block);
    return packed_.get() + column * depth() + offset * padded_steps() * blocks_.padded(block);
  }

  // What a step multiplies by, of a column whose channels lie `stride` apart.
  static A packed_value(const T* column, int64_t step, int64_t stride) {
    if constexpr (kPaired) {
      return paired(column[2 * step * stride], column[(2 * step + 1) * stride]);
    } else {
      return widen(column[step * stride]);
    }
  }

  void pack(int group, int block, int offset) const {
    A* to = packed(group, block, offset);
    const int width = blocks_.width(block), padded = blocks_.padded(block);
    const WeightStrides strides = op_.strides;
    const T* from = op_.weight_row(offset, 0, group) + blocks_.begin(block) * strides.column;
    if (width < padded || steps() < padded_steps()) std::fill_n(to, padded_steps() * padded, 0);
    if (!op_.is_transposed()) {
      for (int64_t c = 0; c < steps(); ++c) {
        GK_INDEPENDENT
        for (int o = 0; o < width; ++o)
          to[c * padded + o] = packed_value(from + o, c, strides.depth);
      }
      return;
    }
    // A cache line of each column at a time.
    for (int64_t begin = 0; begin < steps(); begin += kLine<T>) {
      const int64_t end = smaller(steps(), begin + kLine<T>);
      for (int o = 0; o < width; ++o) {
        const T* column = from + o * strides.column;
        for (int64_t c = begin; c < end; ++c) to[c * padded + o] = packed_value(column, c, 1);
      }
    }
  }

  Panel<A> panel(int group, int block, int offset) const {
    if constexpr (kInPlace) {
      const A* given = op_.weight_row(offset, 0, group) + blocks_.begin(block);
      if (!packs_) return {given, op_.strides.depth, op_.channels.in};
    }
    return {packed(group, block, offset), blocks_.padded(block), padded_steps()};
  }

  // Adds one offset's products to the tile. The lists are padded as multiply_pairs needs them.
  template <int V>
  void multiply(const T* in, const int32_t* sources, const int32_t* slots, int count,
                Panel<A> weights, A* staged, A* tile) const {
    const int64_t in_stride = op_.channels.all_in();
    if constexpr (kProducts == Products::paired) {
      multiply_pairs<V>(reinterpret_cast<const BFloat16Pair*>(in), in_stride / 2, sources, slots,
                        count, weights, tile);
#ifdef GK_AMX
    } else if constexpr (kAmx) {
      multiply_amx<V>(in, in_stride, op_.channels.in, sources, slots, count, weights.values,
                      weights.depth, staged, tile);
#endif
    } else if constexpr (kInPlace) {
      // Both ways sum the same runs of channels, and so give the same bits.
      for (int64_t c = 0; c < weights.depth; c += kTerms) {
        const Panel<A> run{weights.values + c * weights.stride, weights.stride,
                           smaller<int64_t>(kTerms, weights.depth - c)};
        if constexpr (kProducts == Products::nonzero) {
          multiply_nonzero<V>(in + c, in_stride, sources, slots, count, run, tile);
        } else {
          multiply_pairs<V>(in + c, in_stride, sources, slots, count, run, tile);
        }
      }
    } else {
      int32_t counting[kStaged + kAhead];
      for (int r = 0; r < kStaged + kAhead; ++r) counting[r] = r % kStaged;
      for (int p = 0; p < count; p += kStaged) {
        const int some = int(ceil_div(smaller(kStaged, count - p), kRowsOf<V>)) * kRowsOf<V>;
        for (int r = 0; r < some; ++r) {
          widen_row(staged + r * staged_stride(), in + sources[p + r] * in_stride, op_.channels.in);
        }
        multiply_pairs<V>(staged, staged_stride(), counting, slots + p, some, weights, tile);
      }
    }
  }

  int64_t staged_stride() const { return ceil_div(op_.channels.in, S::kLanes) * S::kLanes; }

  void compute(int64_t begin, int rows, int group, int block) const {
    constexpr int kPadding = kRowsOf<1> + kAhead, kRoom = kTile + kCompactionSlack + kPadding;
    constexpr int kWidest = kVectors * S::kLanes;
    const Conv<T> op = op_;
    const int first = blocks_.begin(block), width = blocks_.width(block),
              padded = blocks_.padded(block);

    // The row after the last takes what the padding of the pair lists computes.
    alignas(64) A tile[kTile * kTileWidth + kWidest], bias[kWidest];
    for (int c = 0; c < padded; ++c) bias[c] = op.bias_at(group, first + c);
    blocks_.with_vectors(block, [&](auto vectors) {
      constexpr int kWidth = decltype(vectors)::value * S::kLanes;
      for (int row = 0; row <= rows; ++row) memcpy(tile + row * kWidth, bias, kWidth * sizeof(A));
    });

    const int64_t staged_size = kAmx ? 2 * S::kLanes * padded_steps() : kStaged * staged_stride();
    const auto staged = scratch<A>(kInPlace ? 0 : staged_size);
    int32_t sources[kRoom], slots[kRoom];
    for (int k = 0; k < op.map.offsets; ++k) {
      const int count = collect_pairs(op.map, k, begin, rows, sources, slots);
      if (count == 0) continue;
      stop_if_interrupted();
      std::fill_n(sources + count, kPadding, sources[count - 1]);
      std::fill_n(slots + count, kPadding, rows);
      blocks_.with_vectors(block, [&](auto vectors) {
        multiply<decltype(vectors)::value>(op.input_row(0, group), sources, slots, count,
                                           panel(group, block, k), staged.get(), tile);
      });
    }

    for (int row = 0; row < rows; ++row) {
      T* out = op.output_row(begin + row, group) + first;
      GK_INDEPENDENT
      for (int c = 0; c < width; ++c) out[c] = narrow<T>(tile[row * padded + c]);
      if (op.tail.any)
        tail_.apply(op.out, out - op.out, group * op.channels.out + first, width, op.out);
    }
  }

  Conv<T> op_;
  RowTail<T> tail_;
  ColumnBlocks<A, kVectors> blocks_;
  bool packs_;
  decltype(scratch<A>(0)) packed_;
};

template <class T>
void convolve(const Context& context, const Conv<T>& op) {
#ifdef GK_AMX
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (op.channels.in % 2 == 0 && amx_pays(op.channels)) {
      Forward<T, Products::amx>(op).run(context);
      return;
    }
  }
#endif
  if constexpr (std::is_same_v<T, BFloat16> && kCompilesPairs) {
    if (multiplies_pairs() && op.channels.in % 2 == 0) {
      Forward<T, Products::paired>(op).run(context);
      return;
    }
  }
  if constexpr (std::is_same_v<T, float>) {
    const bool skips = skipping_pays(op.features, op.map, op.channels);
    if (skips && Forward<T, Products::nonzero>(op).run(context)) return;
  }
  Forward<T, Products::all>(op).run(context);
}

}  // namespace

void conv_forward(const Context& context, In features, In weight, Ints strides, In bias, In table,
                  In order, In mean, In variance, In gain, In shift, double eps, In residual,
                  bool relu, Ints, Out out) {
  const Map map(table, order, features.shape[0]);
  const TailArguments tail{mean, variance, gain, shift, eps, residual, relu};
  if (checked_channels(features, weight, bias, map, tail, out).depthwise()) {
    return depthwise_forward(context, features, weight, bias, map, out);
  }
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    fresh<T>(out);
    convolve(context, Conv<T>(features, weight, WeightStrides::of(strides), bias, map,
                              Tail<T>(tail, out), out));
  });
}

}  // namespace gridkit
