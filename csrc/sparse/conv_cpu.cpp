// Sparse convolution on the CPU. A task owns a tile of output rows, which stays in cache. For each
// offset, the tile's pairs go through a register kernel that reads the input rows where they lie.
#include "sparse/conv_cpu.h"

#include <algorithm>
#include <numeric>

#include "sparse/kernels.h"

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
template <int V, int R, class A>
GK_SHARED_FN void multiply_rows(const A* in, int64_t in_stride, const int32_t* sources,
                                const int32_t* slots, Panel<A> panel, A* tile) {
  using S = Simd<A>;
  const A* rows[R];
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
template <int V, class A>
__attribute__((noinline)) void multiply_pairs(const A* in, int64_t in_stride,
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

template <class T>
class Forward {
 public:
  using A = Wide<T>;

  explicit Forward(const Conv<T>& op)
      : op_(op),
        blocks_(op.channels.out),
        // For a few rows, packing the weights would cost more than using them.
        packs_(!kInPlace || op.is_transposed() || op.map.columns > kFewRows ||
               op.channels.out != blocks_.padded_total()),
        packed_(
            scratch<A>(packs_ * int64_t(op.channels.groups) * blocks_.padded_total() * depth())) {}

  void run(const Context& context) {
    const int64_t parts = int64_t(op_.channels.groups) * blocks_.count();
    const int64_t weights = depth() * op_.channels.all_out();
    parallel_tasks(threads_for(context, weights / 4), packs_ * parts * op_.map.offsets,
                   [&](int64_t task) {
                     const int64_t part = task / op_.map.offsets;
                     pack(int(part / blocks_.count()), int(part % blocks_.count()),
                          int(task % op_.map.offsets));
                   });
    const int threads = threads_for(context, op_.map.columns * (weights / 256 + 1));
    // A row's sum does not depend on its tile, so the tiles may suit the threads.
    const int64_t tiles = ceil_div(ceil_div(op_.map.columns, kTile), threads) * threads;
    // All tiles for some columns come first, which keeps their weights in cache.
    parallel_tasks(threads, tiles * ceil_div(parts, kTogether), [&](int64_t task) {
      const int64_t first = task / tiles * kTogether,
                    begin = op_.map.split_begin(task % tiles, tiles);
      const int rows = int(op_.map.split_begin(task % tiles + 1, tiles) - begin);
      for (int64_t part = first; part < smaller(parts, first + kTogether); ++part) {
        const int group = int(part / blocks_.count()), block = int(part % blocks_.count());
        blocks_.with_vectors(block, [&](auto vectors) {
          compute<decltype(vectors)::value>(begin, rows, group, block);
        });
      }
    });
  }

 private:
  static constexpr bool kInPlace = std::is_same_v<T, A>;
  static constexpr int kTile = 1024, kFewRows = 256;
  // Narrow blocks of columns share a task, and so the input rows that it has in cache.
  static constexpr int kTogether = 256 / (kMaxVectors * kVectorBytes);

  int64_t depth() const { return int64_t(op_.map.offsets) * op_.channels.in; }

  // One offset's weights for one block of columns are contiguous, and stay in the first cache.
  A* packed(int group, int block, int64_t offset) const {
    const int64_t column = int64_t(group) * blocks_.padded_total() + blocks_.begin(block);
    return packed_.get() + column * depth() + offset * op_.channels.in * blocks_.padded(block);
  }

  void pack(int group, int block, int offset) const {
    A* to = packed(group, block, offset);
    const int first = blocks_.begin(block), width = blocks_.width(block),
              step = blocks_.padded(block);
    const int in = op_.channels.in;
    if (!op_.is_transposed()) {
      for (int c = 0; c < in; ++c)
        widen_row(to + int64_t(c) * step, op_.weight_row(offset, c, group) + first, width);
      return;
    }
    // A cache line of each column at a time.
    for (int64_t begin = 0; begin < in; begin += kLine<T>) {
      const int64_t end = smaller<int64_t>(in, begin + kLine<T>);
      for (int o = 0; o < step; ++o) {
        const T* column =
            op_.weight_row(offset, 0, 0) + (first + smaller(o, width - 1)) * op_.strides.column;
        for (int64_t c = begin; c < end; ++c) to[c * step + o] = o < width ? widen(column[c]) : 0;
      }
    }
  }

  Panel<A> panel(int group, int block, int offset) const {
    if constexpr (kInPlace) {
      const A* given = op_.weight_row(offset, 0, group) + blocks_.begin(block);
      if (!packs_) return {given, op_.strides.depth, op_.channels.in};
    }
    return {packed(group, block, offset), blocks_.padded(block), op_.channels.in};
  }

  template <int V>
  void compute(int64_t begin, int rows, int group, int block) const {
    using S = Simd<A>;
    constexpr int kWidth = V * S::kLanes, kRoom = kTile + kCompactionSlack + kAhead + kRowsOf<V>;
    const Conv<T> op = op_;
    const int in = op.channels.in, first = blocks_.begin(block), width = blocks_.width(block);

    // The row after the last takes what the padding of the pair lists computes.
    alignas(64) A tile[(kTile + 1) * kWidth], bias[kWidth];
    for (int c = 0; c < kWidth; ++c) bias[c] = op.bias_at(group, first + c);
    for (int row = 0; row <= rows; ++row) memcpy(tile + row * kWidth, bias, sizeof bias);

    const int64_t staged_stride = ceil_div(in, S::kLanes) * S::kLanes;
    const auto staged = scratch<A>(kInPlace ? 0 : kStaged * staged_stride);
    int32_t sources[kRoom], slots[kRoom], counting[kStaged + kAhead];
    for (int r = 0; r < kStaged + kAhead; ++r) counting[r] = r % kStaged;
    for (int k = 0; k < op.map.offsets; ++k) {
      const int count = collect_pairs(op.map, k, begin, rows, sources, slots);
      if (count == 0) continue;
      stop_if_interrupted();
      std::fill_n(sources + count, kRowsOf<V> + kAhead, sources[count - 1]);
      std::fill_n(slots + count, kRowsOf<V>, rows);
      const Panel<A> weights = panel(group, block, k);
      if constexpr (kInPlace) {
        multiply_pairs<V>(op.input_row(0, group), op.channels.all_in(), sources, slots, count,
                          weights, tile);
      } else {
        for (int p = 0; p < count; p += kStaged) {
          const int some = int(ceil_div(smaller(kStaged, count - p), kRowsOf<V>)) * kRowsOf<V>;
          for (int r = 0; r < some; ++r) {
            widen_row(&staged[r * staged_stride], op.input_row(sources[p + r], group), in);
          }
          multiply_pairs<V>(staged.get(), staged_stride, counting, slots + p, some, weights, tile);
        }
      }
    }

    for (int row = 0; row < rows; ++row) {
      T* out = op.output_row(begin + row, group) + first;
      const A* sums = tile + row * kWidth;
      if (kInPlace && width == kWidth) {
        memcpy(out, sums, kWidth * sizeof(T));
      } else {
        for (int c = 0; c < width; ++c) out[c] = narrow<T>(sums[c]);
      }
    }
  }

  Conv<T> op_;
  ColumnBlocks<A> blocks_;
  bool packs_;
  decltype(scratch<A>(0)) packed_;
};

}  // namespace

void conv_forward(const Context& context, In features, In weight, int64_t offset_stride,
                  int64_t depth_stride, int64_t column_stride, In bias, In table, In order, bool,
                  int, Out, Out, Out, Out out) {
  const Map map(table, order, features.shape[0]);
  if (checked_channels(features, weight, bias, map, out).depthwise()) {
    return depthwise_forward(context, features, weight, bias, map, out);
  }
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    fresh<T>(out);
    const WeightStrides strides{offset_stride, depth_stride, column_stride};
    Forward<T>(Conv<T>(features, weight, strides, bias, map, out)).run(context);
  });
}

}  // namespace gridkit
