// The weight gradient on the CPU. A task takes a run of the map's columns tile by tile, so that the
// rows stay in cache across offsets. A register kernel sums a piece of an offset's pairs, while the
// rows of the next piece are fetched.
#include <algorithm>
#include <vector>

#include "sparse/conv_cpu.h"
#include "sparse/conv_gradient_amx_cpu.h"
#include "sparse/conv_gradient_cpu.h"
#include "sparse/conv_zeros_cpu.h"
#include "sparse/kernels.h"

namespace gridkit {
namespace {

constexpr int kTile = 1024;
// The columns whose pieces are added in float32: at most 512 of them for one weight.
constexpr int kLeg = 32 * kTile;
constexpr int kWideLayer = 128 * 64;
constexpr size_t kLongRow = 128 * kMaxVectors;  // In bytes. Narrow blocks read a row more often.

// A cache line of each row in a list.
struct Lines {
  const char* const* rows;
  int64_t at;
};

template <class X, class A>
struct Block {
  const X* const* x;
  const A* const* g;
  int pairs, first, width;  // `first` and `width` are of the output channels.
  A* out;
  int64_t out_stride;
};

// out[i][o] += the sum over pairs of x[pair][i] * g[pair][o], for R channels from `channel` on.
template <int V, int R, class X, class A>
__attribute__((noinline)) void add_outer_products(const Block<X, A>& block, int64_t channel,
                                                  Lines ahead) {
  using S = Simd<A>;
  const int64_t stride = block.out_stride;
  A* const out = block.out + channel * stride + block.first;
  typename S::Vector sums[R][V];
  GK_UNROLL
  for (int r = 0; r < R; ++r) {
    // A wide layer's sums leave the cache between two tiles.
    if constexpr (V == kMaxVectors) prefetch_row(out + r * stride, V * S::kLanes);
    GK_UNROLL
    for (int v = 0; v < V; ++v) sums[r][v] = typename S::Vector{};
  }
  int64_t p = 0;
  do {
    const X* x = block.x[p] + channel;
    const A* g = block.g[p] + block.first;
    // Or GCC keeps each row's offset in a register of its own, and runs out of them.
    asm("" : "+r"(x), "+r"(g));
    constexpr int kRows = std::is_same_v<X, BFloat16Pair> ? 2 : 1;
    for (int r = 0; r < kRows; ++r) __builtin_prefetch(ahead.rows[kRows * p + r] + ahead.at);
    typename S::Vector gradient[V];
    GK_UNROLL
    for (int v = 0; v < V; ++v) gradient[v] = S::load(g + v * S::kLanes);
    GK_UNROLL
    for (int r = 0; r < R; ++r) {
      GK_UNROLL
      for (int v = 0; v < V; ++v) sums[r][v] = S::multiply_add(x[r], gradient[v], sums[r][v]);
    }
  } while (++p < block.pairs);

  const int width = block.width;
  alignas(64) A last[R][S::kLanes];
  GK_UNROLL
  for (int r = 0; r < R; ++r) {
    GK_UNROLL
    for (int v = 0; v < V; ++v) {
      A* to = out + r * stride + v * S::kLanes;
      if (v < V - 1 || width == V * S::kLanes) {
        S::store(to, S::load(to) + sums[r][v]);
      } else {
        S::store(last[r], sums[r][v]);
      }
    }
  }
  constexpr int kWhole = (V - 1) * S::kLanes;
  for (int r = 0; r < R && width < V * S::kLanes; ++r) {
    for (int c = kWhole; c < width; ++c) out[r * stride + c] += last[r][c - kWhole];
  }
}

// As many rows at a time as the registers hold, and then fewer.
template <int V, int R = kRowsOf<V>, class X, class A, class Ahead>
void add_block(const Block<X, A>& block, int channel, int channels, Ahead& ahead) {
  for (; channel + R <= channels; channel += R) add_outer_products<V, R>(block, channel, ahead());
  if constexpr (R > 1) add_block<V, smaller(R - 1, 4)>(block, channel, channels, ahead);
}

// As widen_row, for two rows whose values share each lane. Without `high`, its values are zero.
GK_SHARED_FN void pair_rows(float* to, const BFloat16* low, const BFloat16* high, int count) {
  using S = Simd<float>;
  if (count % S::kLanes != 0) S::store(to + count / S::kLanes * S::kLanes, S::Vector{});
  if (high == nullptr) {
    for (int c = 0; c < count; ++c) to[c] = paired(low[c], {});
    return;
  }
  GK_INDEPENDENT
  for (int c = 0; c < count; ++c) to[c] = paired(low[c], high[c]);
}

// Sums a piece with all its products, of single values or paired ones.
template <class T, Products kProducts>
class OuterProducts {
 public:
  using A = Wide<T>;
  static constexpr bool kPaired = kProducts == Products::paired;
  static constexpr int kPairs = kPaired ? kLongestPiece : kPiece;

  // Long rows are copied, as in place they would compete for a few sets of the cache. The
  // copies lie an odd number of lines apart for the same reason.
  explicit OuterProducts(Channels channels)
      : channels_(channels),
        blocks_(channels.out),
        copies_x_(!std::is_same_v<T, A> || channels_.all_in() * sizeof(A) > kLongRow),
        copies_g_(!std::is_same_v<T, A> || channels_.all_out() * sizeof(A) > kLongRow ||
                  channels_.out != blocks_.padded_total()),
        x_stride_((ceil_div(channels_.in, kLine<A>) | 1) * kLine<A>),
        g_stride_((ceil_div(channels_.out, kLine<A>) | 1) * kLine<A>),
        x_(scratch<A>(kPiece * x_stride_)),
        g_(scratch<A>(kPiece * g_stride_)) {}

  void sum(const Piece<T>& piece, const Piece<T>& next) const {
    using X = std::conditional_t<kPaired, BFloat16Pair, A>;
    const X* x_list[kPiece];
    const A* g_list[kPiece];
    const int terms = kPaired ? (piece.pairs + 1) / 2 : piece.pairs;
    Block<X, A> block{x_list, g_list, terms, 0, 0, piece.out, channels_.all_out()};
    if constexpr (std::is_same_v<T, A>) block.x = piece.x, block.g = piece.g;
    if (copies_x_)
      block.x = copied(piece.x, piece.pairs, channels_.in, x_.get(), x_stride_, x_list);
    if (copies_g_)
      block.g = copied(piece.g, piece.pairs, channels_.out, g_.get(), g_stride_, g_list);

    // Each call of the kernel fetches one more line of the next rows: those of x, then those of g.
    const int64_t x_lines = ceil_div(channels_.in, kLine<T>),
                  g_lines = ceil_div(channels_.out, kLine<T>);
    int64_t line = 0;
    auto ahead = [&]() -> Lines {
      const int64_t at = smaller(line++, x_lines + g_lines - 1);
      const T* const* rows = at < x_lines ? next.x : next.g;
      return {reinterpret_cast<const char* const*>(rows), (at < x_lines ? at : at - x_lines) * 64};
    };
    for (int at = 0; at < blocks_.count(); ++at) {
      block.first = blocks_.begin(at), block.width = blocks_.width(at);
      blocks_.with_vectors(at, [&](auto vectors) {
        add_block<decltype(vectors)::value>(block, 0, channels_.in, ahead);
      });
    }
  }

 private:
  template <class X>
  static const X* const* copied(const T* const* rows, int pairs, int length, A* to, int64_t stride,
                                const X** list) {
    for (int p = 0, term = 0; p < pairs; p += kPaired ? 2 : 1, to += stride) {
      list[term++] = reinterpret_cast<const X*>(to);
      if constexpr (kPaired) {
        pair_rows(to, rows[p], p + 1 < pairs ? rows[p + 1] : nullptr, length);
      } else {
        widen_row(to, rows[p], length);
      }
    }
    return list;
  }

  Channels channels_;
  ColumnBlocks<A> blocks_;
  bool copies_x_, copies_g_;
  int64_t x_stride_, g_stride_;
  decltype(scratch<A>(0)) x_, g_;
};

// Sums a piece without the zeros of its features. A channel's terms are the piece's pairs.
class NonzeroProducts {
 public:
  static constexpr int kPairs = kTerms;

  explicit NonzeroProducts(Channels channels)
      : channels_(channels),
        blocks_(channels.out),
        x_(scratch<float>(int64_t(kTerms) * channels.in)),
        terms_(scratch<uint64_t>(channels.in)) {}

  void sum(const Piece<float>& piece, const Piece<float>& next) const {
    copy_features(piece);
    for (int at = 0; at < blocks_.count(); ++at) {
      blocks_.with_vectors(
          at, [&](auto vectors) { sum_block<decltype(vectors)::value>(piece, next, at); });
    }
  }

 private:
  using S = Simd<float>;
  static constexpr int kLanes = S::kLanes;

  // The pairs' values for one vector of channels lie together.
  float* features(int64_t channel) const {
    return x_.get() + channel / kLanes * kLanes * kTerms + channel % kLanes;
  }

  void copy_features(const Piece<float>& piece) const {
    typedef uint32_t Bits __attribute__((vector_size(kVectorBytes)));
    for (int c = 0; c < channels_.in; c += kLanes) {
      float* to = features(c);
      Bits halves[2] = {};
      for (int half = 0; half < 2; ++half) {
        Bits found{}, bit = Bits{} + 1;
        for (int p = 32 * half, end = smaller(piece.pairs, p + 32); p < end; ++p, bit += bit) {
          const S::Vector values = S::load(piece.x[p] + c);
          S::store(to + p * kLanes, values);
          found = values != 0 ? found | bit : found;
        }
        halves[half] = found;
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        terms_[c + lane] = uint64_t{halves[1][lane]} << 32 | halves[0][lane];
      }
    }
  }

  template <int V>
  __attribute__((noinline)) void sum_block(const Piece<float>& piece, const Piece<float>& next,
                                           int block) const {
    constexpr int kWidth = V * kLanes;
    const int first = blocks_.begin(block), pairs = piece.pairs, in = channels_.in;
    alignas(64) float g[kTerms * kWidth];
    for (int p = 0; p < pairs; ++p) memcpy(g + p * kWidth, piece.g[p] + first, sizeof g / kTerms);
    const uint64_t forced = all_finite(g, pairs * kWidth) ? 0 : ~uint64_t{0} >> (kTerms - pairs);

    const int64_t stride = channels_.all_out();
    const int64_t x_share = ceil_div(in, blocks_.count() * kLine<float>) * kLine<float>;
    const int64_t x_first = smaller<int64_t>(block * x_share, in),
                  x_count = smaller(x_share, in - x_first);
    float* out = piece.out + first;
    for (int c = 0; c < in; ++c, out += stride) {
      // Each block fetches its own part of the next piece's rows.
      if (c < next.pairs) {
        prefetch_row(next.g[c] + first, kWidth);
        prefetch_row(next.x[c] + x_first, x_count);
      }
      if (c + 2 < in) prefetch_row(out + 2 * stride, kWidth);
      add_terms<V, kLanes>(terms_[c] | forced, features(c), g, out);
    }
  }

  Channels channels_;
  ColumnBlocks<float, kTermVectors> blocks_;
  decltype(scratch<float>(0)) x_;
  decltype(scratch<uint64_t>(0)) terms_;
};

// Holds each piece back until the next is known, whose rows are fetched while it is summed.
template <class T, class Method>
class PairSums {
 public:
  explicit PairSums(Channels channels) : method_(channels) {}

  void add(const WeightGradient<T>& op, const int32_t* sources, const int32_t* targets, int pairs,
           int group, Wide<T>* out) {
    Piece<T>& next = pieces_[current_ ^= 1];
    next.pairs = pairs, next.out = out;
    for (int p = 0; p < pairs; ++p) {
      next.x[p] = op.input_row(sources[p], group), next.g[p] = op.gradient_row(targets[p], group);
    }
    const Piece<T>& waiting = pieces_[current_ ^ 1];
    // A method may fetch a row for each of an even number of pairs, in this piece or the waiting
    // one.
    const int fetched = (larger(pairs, waiting.pairs) + 1) / 2 * 2;
    for (int p = pairs; p < fetched; ++p) next.x[p] = next.x[0], next.g[p] = next.g[0];
    if (waiting.pairs > 0) method_.sum(waiting, next);
  }

  void finish() {
    const Piece<T>& last = pieces_[current_];
    if (last.pairs > 0) method_.sum(last, last);
  }

 private:
  Method method_;
  Piece<T> pieces_[2];
  int current_ = 0;
};

template <class T>
__attribute__((noinline)) void add_depthwise(const WeightGradient<T> op, const int32_t* sources,
                                             const int32_t* targets, int pairs, Wide<T>* out) {
  for (int p = 0; p < pairs; ++p) {
    const T *x = op.input_row(sources[p], 0), *g = op.gradient_row(targets[p], 0);
    GK_INDEPENDENT
    for (int c = 0; c < op.channels.groups; ++c) out[c] += widen(x[c]) * widen(g[c]);
  }
}

// What one task sums: every `step`-th offset from `first` on, into the partial sums of `split`.
struct Task {
  int split, first, step;
};

// Overwrites the task's partial sums with those of the columns [begin, end).
template <class T, class Method>
void sum_columns(const WeightGradient<T>& op, Task task, int64_t begin, int64_t end) {
  const auto [split, first, step] = task;
  PairSums<T, Method> sums(op.channels);
  const auto of_piece = scratch<Wide<T>>(op.channels.groups);  // For a depthwise layer.
  for (int k = first; k < op.map.offsets; k += step) {
    std::fill_n(op.partial_row(split, k, 0, 0), op.channels.in * op.channels.all_out(), 0);
  }
  int32_t sources[kTile + kCompactionSlack], targets[kTile + kCompactionSlack];
  for (; begin < end; begin += kTile) {
    const int columns = int(smaller<int64_t>(kTile, end - begin));
    for (int k = first; k < op.map.offsets; k += step) {
      stop_if_interrupted();
      const int count = collect_pairs(op.map, k, begin, columns, sources, targets);
      for (int p = 0; p < count; ++p) targets[p] = op.map.target(begin + targets[p]);
      const int pieces = int(ceil_div(count, Method::kPairs));
      for (int piece = 0; piece < pieces; ++piece) {
        const int from = count * piece / pieces, to = count * (piece + 1) / pieces;
        if (op.channels.depthwise()) {
          std::fill_n(of_piece.get(), op.channels.groups, 0);
          add_depthwise(op, sources + from, targets + from, to - from, of_piece.get());
          Wide<T>* out = op.partial_row(split, k, 0, 0);
          for (int c = 0; c < op.channels.groups; ++c) out[c] += of_piece.get()[c];
          continue;
        }
        for (int group = 0; group < op.channels.groups; ++group) {
          sums.add(op, sources + from, targets + from, to - from, group,
                   op.partial_row(split, k, 0, group));
        }
      }
    }
  }
  sums.finish();
}

// A long run is summed leg by leg, and its legs are added in float64.
template <class T, class SumColumns>
void sum_run(const WeightGradient<T>& op, Task task, SumColumns sum) {
  const int64_t begin = op.map.split_begin(task.split, op.splits);
  const int64_t end = op.map.split_begin(task.split + 1, op.splits);
  if (end - begin <= kLeg || std::is_same_v<T, double>) return sum(op, task, begin, end);
  const int64_t weights = op.channels.in * op.channels.all_out();
  std::vector<double> totals(ceil_div(op.map.offsets - task.first, task.step) * weights);
  for (int64_t leg = begin; leg < end; leg += kLeg) {
    sum(op, task, leg, smaller(end, leg + kLeg));
    double* total = totals.data();
    for (int k = task.first; k < op.map.offsets; k += task.step, total += weights) {
      Wide<T>* partial = op.partial_row(task.split, k, 0, 0);
      for (int64_t at = 0; at < weights; ++at) partial[at] = Wide<T>(total[at] += partial[at]);
    }
  }
}

template <class T>
auto choose_method(const WeightGradient<T>& op) {
#ifdef GK_AMX
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (amx_pays(op.channels)) return sum_columns<T, AmxProducts>;
  }
#endif
  if constexpr (std::is_same_v<T, BFloat16> && kCompilesPairs) {
    if (multiplies_pairs()) return sum_columns<T, OuterProducts<T, Products::paired>>;
  }
  if constexpr (std::is_same_v<T, float>) {
    if (skipping_pays(op.features, op.map, op.channels)) return sum_columns<T, NonzeroProducts>;
  }
  return sum_columns<T, OuterProducts<T, Products::all>>;
}

void sum_runs(const Context& context, In features, In grad_out, const Map& map, Out partials) {
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    fresh<Wide<T>>(partials);
    const WeightGradient<T> op(features, grad_out, map, partials);
    const int threads =
        threads_for(context, op.map.columns * (partials.size() / op.splits / 256 + 1));
    // Offsets are divided among tasks only as far as the threads need. That changes no sum's order.
    // Each task reads all rows again, which costs a wide layer less than a thread that idles.
    const int tasks = threads > 1 && int64_t(op.channels.in) * op.channels.out >= kWideLayer
                          ? 8 * threads
                          : 4 * threads - 3;
    const int shares = int(smaller<int64_t>(op.map.offsets, ceil_div(tasks, op.splits)));
    const auto sum = choose_method(op);
    parallel_tasks(threads, int64_t(op.splits) * shares, [&](int64_t task) {
      sum_run(op, {int(task / shares), int(task % shares), shares}, sum);
    });
  });
}

void sum_partials(const Context& context, In partials, Out out) {
  with_float_type(out, [&](auto zero) {
    using T = decltype(zero);
    const SumPartials<T> op(partials, out);
    // The CPU has few runs. They are added in order, a stretch at a time so that they vectorise.
    parallel_ranges(context, op.size, op.count, [op](int64_t begin, int64_t end) {
      for (Wide<T> sums[kTile]; begin < end; begin += kTile) {
        const int64_t length = smaller<int64_t>(kTile, end - begin);
        std::copy_n(op.partials + begin, length, sums);
        for (int64_t s = 1; s < op.count; ++s) {
          for (int64_t at = 0; at < length; ++at) sums[at] += op.partials[s * op.size + begin + at];
        }
        for (int64_t at = 0; at < length; ++at) op.out[begin + at] = narrow<T>(sums[at]);
      }
    });
  });
}

}  // namespace

void conv_weight_gradient(const Context& context, In features, In grad_out, In table, In order, In,
                          Ints plan, Out out) {
  const Map map(table, order, features.shape[0]);
  checked_gradient_channels(features, grad_out, map, out);
  const Array runs = room_for_runs(context, GradientPlan::of(plan).shares, features, out);
  sum_runs(context, features, grad_out, map, runs);
  if (runs.address != out.address) sum_partials(context, runs, out);
}

}  // namespace gridkit
