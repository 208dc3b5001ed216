// The weight gradient on the CPU. A task takes a run of the map's columns tile by tile, so that the
// rows stay in cache across offsets, and packs a few pairs at a time for the register kernel.
#include <algorithm>

#include "sparse/conv_cpu.h"
#include "sparse/kernels.h"

namespace gridkit {
namespace {

constexpr int kTile = 1024, kPacked = 96;

// out[i][o] += the sum over pairs of x[pair][i] * g[pair][o]. Rows of x have room for kRowsOf<V>
// values beyond `depth`.
template <int V, class A>
__attribute__((noinline)) void add_outer_products(const A* x, int64_t x_stride, int depth,
                                                  const A* g, int pairs, A* out, int64_t out_stride,
                                                  int width) {
  using S = Simd<A>;
  constexpr int R = kRowsOf<V>, kWidth = V * S::kLanes;
  for (int i = 0; i < depth; i += R) {
    typename S::Vector sums[R][V] = {};
    for (int64_t p = 0; p < pairs; ++p) {
      typename S::Vector gradient[V];
      GK_UNROLL
      for (int v = 0; v < V; ++v) gradient[v] = S::load(g + p * kWidth + v * S::kLanes);
      GK_UNROLL
      for (int r = 0; r < R; ++r) {
        GK_UNROLL
        for (int v = 0; v < V; ++v) {
          sums[r][v] = S::multiply_add(x[p * x_stride + i + r], gradient[v], sums[r][v]);
        }
      }
    }
    alignas(64) A block[R][kWidth];
    GK_UNROLL
    for (int r = 0; r < R; ++r) {
      GK_UNROLL
      for (int v = 0; v < V; ++v) S::store(block[r] + v * S::kLanes, sums[r][v]);
    }
    for (int r = 0; r < smaller(R, depth - i); ++r) {
      A* to = out + (i + r) * out_stride;
      int c = 0;
      for (; c + S::kLanes <= width; c += S::kLanes) {
        S::store(to + c, S::load(to + c) + S::load(block[r] + c));
      }
      for (; c < width; ++c) to[c] += block[r][c];
    }
  }
}

template <class T>
class PairSums {
 public:
  using A = Wide<T>;

  // The extra cache line also keeps rows from competing for one cache set.
  explicit PairSums(const WeightGradient<T>& op)
      : op_(op),
        blocks_(op.channels.out),
        x_stride_(ceil_div(op.channels.in, 16) * 16 + 16),
        x_(scratch<A>(kPacked * x_stride_)),
        g_(scratch<A>(int64_t(kPacked) * blocks_.padded_total())) {
    std::fill_n(x_.get(), kPacked * x_stride_, A(0));
  }

  void add(const int32_t* sources, const int32_t* targets, int pairs, int group, A* out) const {
    const WeightGradient<T> op = op_;
    for (int p = 0; p < pairs; ++p) {
      widen_row(x_.get() + p * x_stride_, op.input_row(sources[p], group), op.channels.in);
    }
    for (int block = 0; block < blocks_.count(); ++block) {
      const int first = blocks_.begin(block), width = blocks_.width(block);
      const int step = blocks_.padded(block);
      for (int p = 0; p < pairs; ++p) {
        widen_row(g_.get() + p * step, op.gradient_row(targets[p], group) + first, width);
      }
      blocks_.with_vectors(block, [&](auto vectors) {
        add_outer_products<decltype(vectors)::value>(x_.get(), x_stride_, op.channels.in, g_.get(),
                                                     pairs, out + first, op.channels.all_out(),
                                                     width);
      });
    }
  }

 private:
  WeightGradient<T> op_;
  ColumnBlocks<A> blocks_;
  int64_t x_stride_;
  decltype(scratch<A>(0)) x_, g_;
};

template <class T>
void add_depthwise(const WeightGradient<T> op, const int32_t* sources, const int32_t* targets,
                   int pairs, Wide<T>* out) {
  for (int p = 0; p < pairs; ++p) {
    const T *x = op.input_row(sources[p], 0), *g = op.gradient_row(targets[p], 0);
    GK_INDEPENDENT
    for (int c = 0; c < op.channels.groups; ++c) out[c] += widen(x[c]) * widen(g[c]);
  }
}

// Takes every `step`-th offset from `first` on.
template <class T>
void sum_split(const WeightGradient<T>& op, int split, int first, int step) {
  const PairSums<T> sums(op);
  for (int k = first; k < op.map.offsets; k += step) {
    std::fill_n(op.partial_row(split, k, 0, 0), op.channels.in * op.channels.all_out(), 0);
  }
  int32_t sources[kTile + kCompactionSlack], targets[kTile + kCompactionSlack];
  const int64_t end = op.map.split_begin(split + 1, op.splits);
  for (int64_t begin = op.map.split_begin(split, op.splits); begin < end; begin += kTile) {
    const int columns = int(smaller<int64_t>(kTile, end - begin));
    for (int k = first; k < op.map.offsets; k += step) {
      const int count =
          keep_present(op.map.table + k * op.map.columns + begin, columns, sources, targets);
      for (int p = 0; p < count; ++p) targets[p] = op.map.order[begin + targets[p]];
      if (op.channels.depthwise()) {
        add_depthwise(op, sources, targets, count, op.partial_row(split, k, 0, 0));
        continue;
      }
      const int pieces = int(ceil_div(count, kPacked));
      for (int piece = 0; piece < pieces; ++piece) {
        const int from = count * piece / pieces, to = count * (piece + 1) / pieces;
        for (int group = 0; group < op.channels.groups; ++group) {
          sums.add(sources + from, targets + from, to - from, group,
                   op.partial_row(split, k, 0, group));
        }
      }
    }
  }
}

}  // namespace

void conv_weight_gradient(const Context& context, In features, In grad_out, In table, In order,
                          bool, Out partials) {
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    fresh<Wide<T>>(partials);
    const WeightGradient<T> op(features, grad_out, {table, order}, partials);
    const int threads =
        threads_for(context, op.map.columns * (partials.size() / op.splits / 256 + 1));
    // Offsets are divided among tasks only as far as the threads need. That changes no sum's order.
    const int shares = int(smaller<int64_t>(op.map.offsets, ceil_div(4 * threads - 3, op.splits)));
    parallel_tasks(threads, int64_t(op.splits) * shares, [&](int64_t task) {
      sum_split(op, int(task / shares), int(task % shares), shares);
    });
  });
}

}  // namespace gridkit
