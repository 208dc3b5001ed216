// Sparse convolution on the CPU. A task owns a tile of output rows, which stays in cache. For each
// offset, the tile's pairs go through a register kernel that reads the input rows where they lie.
#include "sparse/conv_cpu.h"

#include <algorithm>
#include <numeric>

#include "sparse/kernels.h"

namespace gridkit {
namespace {

constexpr int kTile = 512;
// 16-bit rows are widened this many at a time. Every kRowsOf divides it.
constexpr int kStaged = 24;

// tile[slots[p]] += in[sources[p]] @ weight. Both lists go on to a multiple of kRowsOf<V>.
template <int V, class A>
__attribute__((noinline)) void multiply_pairs(const A* in, int64_t in_stride,
                                              const int32_t* sources, const int32_t* slots,
                                              int count, const A* weight, int64_t depth, A* tile) {
  using S = Simd<A>;
  constexpr int R = kRowsOf<V>, kWidth = V * S::kLanes;
  for (int p = 0; p < count; p += R) {
    const A* rows[R];
    typename S::Vector sums[R][V];
    GK_UNROLL
    for (int r = 0; r < R; ++r) {
      rows[r] = in + sources[p + r] * in_stride;
      GK_UNROLL
      for (int v = 0; v < V; ++v)
        sums[r][v] = S::load(tile + slots[p + r] * kWidth + v * S::kLanes);
    }
    for (int64_t c = 0; c < depth; ++c) {
      typename S::Vector w[V];
      GK_UNROLL
      for (int v = 0; v < V; ++v) w[v] = S::load(weight + c * kWidth + v * S::kLanes);
      GK_UNROLL
      for (int r = 0; r < R; ++r) {
        GK_UNROLL
        for (int v = 0; v < V; ++v) sums[r][v] = S::multiply_add(rows[r][c], w[v], sums[r][v]);
      }
    }
    GK_UNROLL
    for (int r = 0; r < R; ++r) {
      GK_UNROLL
      for (int v = 0; v < V; ++v)
        S::store(tile + slots[p + r] * kWidth + v * S::kLanes, sums[r][v]);
    }
  }
}

template <class T>
class Forward {
 public:
  using A = Wide<T>;

  explicit Forward(const Conv<T>& op)
      : op_(op),
        blocks_(op.channels.out),
        packed_(scratch<A>(int64_t(op.channels.groups) * blocks_.padded_total() * depth())) {}

  void run(const Context& context) {
    const int64_t parts = int64_t(op_.channels.groups) * blocks_.count();
    const int64_t weights = depth() * op_.channels.all_out();
    parallel_tasks(threads_for(context, weights / 4), parts * op_.map.offsets, [&](int64_t task) {
      const int64_t part = task / op_.map.offsets;
      pack(int(part / blocks_.count()), int(part % blocks_.count()), int(task % op_.map.offsets));
    });
    const int64_t tiles = ceil_div(op_.map.columns, kTile);
    const int threads = threads_for(context, op_.map.columns * (weights / 256 + 1));
    parallel_tasks(threads, tiles * parts, [&](int64_t task) {
      const int group = int(task % parts / blocks_.count()), block = int(task % blocks_.count());
      blocks_.with_vectors(block, [&](auto vectors) {
        compute<decltype(vectors)::value>(task / parts * kTile, group, block);
      });
    });
  }

 private:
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
    for (int c = 0; c < op_.channels.in; ++c, to += step) {
      widen_row(to, op_.weight_row(offset, c, group) + first, width);
    }
  }

  template <int V>
  void compute(int64_t begin, int group, int block) const {
    using S = Simd<A>;
    constexpr int kWidth = V * S::kLanes;
    constexpr bool kInPlace = std::is_same_v<T, A>;
    const Conv<T> op = op_;
    const int rows = int(smaller<int64_t>(kTile, op.map.columns - begin)), in = op.channels.in;
    const int first = blocks_.begin(block), width = blocks_.width(block);

    // The row after the last takes what the padding of the pair lists computes.
    alignas(64) A tile[(kTile + 1) * kWidth], bias[kWidth];
    for (int c = 0; c < kWidth; ++c) bias[c] = op.bias_at(group, first + c);
    for (int row = 0; row <= rows; ++row) memcpy(tile + row * kWidth, bias, sizeof bias);

    const int64_t staged_stride = ceil_div(in, S::kLanes) * S::kLanes;
    const auto staged = scratch<A>(kInPlace ? 0 : kStaged * staged_stride);
    int32_t sources[kTile + kCompactionSlack], slots[kTile + kCompactionSlack], counting[kStaged];
    std::iota(counting, counting + kStaged, 0);
    for (int k = 0; k < op.map.offsets; ++k) {
      const int count =
          keep_present(op.map.table + k * op.map.columns + begin, rows, sources, slots);
      if (count == 0) continue;
      std::fill_n(sources + count, kRowsOf<V>, sources[0]);
      std::fill_n(slots + count, kRowsOf<V>, rows);
      const A* weight = packed(group, block, k);
      if constexpr (kInPlace) {
        multiply_pairs<V>(op.input_row(0, group), op.channels.all_in(), sources, slots, count,
                          weight, in, tile);
      } else {
        for (int p = 0; p < count; p += kStaged) {
          const int some = int(ceil_div(smaller(kStaged, count - p), kRowsOf<V>)) * kRowsOf<V>;
          for (int r = 0; r < some; ++r) {
            widen_row(&staged[r * staged_stride], op.input_row(sources[p + r], group), in);
          }
          multiply_pairs<V>(staged.get(), staged_stride, counting, slots + p, some, weight, in,
                            tile);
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
  decltype(scratch<A>(0)) packed_;
};

}  // namespace

void conv_forward(const Context& context, In features, In weight, In bias, In table, In order, bool,
                  Out out) {
  const Map map(table, order);
  if (Channels(features, weight).depthwise()) {
    return depthwise_forward(context, features, weight, bias, map, out);
  }
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    fresh<T>(out);
    Forward<T>(Conv<T>(features, weight, bias, map, out)).run(context);
  });
}

}  // namespace gridkit
