// Sparse convolution on CUDA. This file chooses the kernel, and has the plain tiled ones that serve
// exact float32, float64 and GPUs before 8.0.
#include "sparse/kernels.h"
#include "sparse/tiles.h"

namespace gridkit {
namespace {

constexpr int kDepth = 16;

template <class A>
struct alignas(16) Quad {
  A at[4];
};

// A block multiplies [Rows, kDepth] by [kDepth, Columns], and each thread keeps 4 by 4 sums.
template <class A, int Rows, int Columns>
struct Operands {
  static_assert(Rows * Columns == 16 * kBlockSize);

  Quad<A> left[kDepth][Rows / 4 + 1], right[kDepth][Columns / 4];

  static __device__ int row() { return threadIdx.x / (Columns / 4) * 4; }
  static __device__ int column() { return threadIdx.x % (Columns / 4) * 4; }

  // read_left(depth, row) and read_right(depth, column) give the elements. Neighbouring threads
  // read along the depth of the left side if that is how it lies in memory.
  template <bool DepthIsContiguous, class Left, class Right>
  __device__ __forceinline__ void accumulate(A (&sums)[4][4], const Left& read_left,
                                             const Right& read_right) {
#pragma unroll
    for (int round = 0; round < kDepth * Rows / kBlockSize; ++round) {
      const int item = round * kBlockSize + threadIdx.x;
      const int d = DepthIsContiguous ? item % kDepth : item / Rows;
      const int r = DepthIsContiguous ? item / kDepth : item % Rows;
      left[d][r / 4].at[r % 4] = read_left(d, r);
    }
#pragma unroll
    for (int round = 0; round < kDepth * Columns / kBlockSize; ++round) {
      const int item = round * kBlockSize + threadIdx.x, c = item % Columns;
      right[item / Columns][c / 4].at[c % 4] = read_right(item / Columns, c);
    }
    __syncthreads();
#pragma unroll 4
    for (int d = 0; d < kDepth; ++d) {
      const Quad<A> a = left[d][row() / 4], b = right[d][column() / 4];
#pragma unroll
      for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] += a.at[i / 4] * b.at[i % 4];
    }
    __syncthreads();
  }
};

template <class T, int Rows, int Columns>
__global__ void __launch_bounds__(kBlockSize, 1) tiled_forward_kernel(Conv<T> op) {
  using A = Wide<T>;
  auto& operands = *shared_memory<Operands<A, Rows, Columns>>();
  const OutputTile<Rows, Columns> tile(op.channels);
  A sums[4][4] = {};
  for (int first = 0; first < op.map.offsets; first += 32) {
    const OffsetSets present = present_offsets<kBlockSize>(
        op.map, first, tile.column + threadIdx.x % Rows, shared_memory<uint32_t>());
    for (uint32_t rest = present.block; rest != 0; rest &= rest - 1) {
      const int k = first + trailing_zeros(rest);
      for (int channel = 0; channel < op.channels.in; channel += kDepth) {
        const auto feature = [&](int d, int r) -> A {
          const int32_t row = op.map.source_or_none(k, tile.column + r, op.map.columns);
          const bool exists = row >= 0 && channel + d < op.channels.in;
          return exists ? widen(op.input_row(row, tile.group)[channel + d]) : 0;
        };
        const auto weight = [&](int d, int c) -> A {
          const bool exists = channel + d < op.channels.in && tile.channel + c < op.channels.out;
          return exists ? widen(op.weight_row(k, channel + d,
                                              tile.group)[(tile.channel + c) * op.strides.column])
                        : 0;
        };
        operands.template accumulate<true>(sums, feature, weight);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int64_t column = tile.column + operands.row() + i / 4;
    const int channel = tile.channel + operands.column() + i % 4;
    if (column < op.map.columns && channel < op.channels.out) {
      const A sum = sums[i / 4][i % 4] + op.bias_at(tile.group, channel);
      op.output_row(column, tile.group)[channel] = narrow<T>(sum);
    }
  }
}

template <class T, int Rows, int Columns>
void tiled_forward(const Context& context, const Conv<T>& op) {
  const LaunchShape shape{OutputTile<Rows, Columns>::count(op.map, op.channels), kBlockSize,
                          sizeof(Operands<Wide<T>, Rows, Columns>)};
  launch(context, tiled_forward_kernel<T, Rows, Columns>, shape, op);
}

constexpr int kSide = 64;

template <class A>
struct GradientMemory {
  PairList pairs;
  Operands<A, kSide, kSide> operands;
};

template <class T>
__global__ void __launch_bounds__(kBlockSize, 1) tiled_gradient_kernel(WeightGradient<T> op) {
  using A = Wide<T>;
  auto& memory = *shared_memory<GradientMemory<A>>();
  const WeightTile<kSide> tile(op);
  A sums[4][4] = {};
  for (int64_t begin = tile.begin; begin < tile.end; begin += PairList::kColumns) {
    const int count =
        memory.pairs.template collect<kBlockSize>(op.map, tile.offset, begin, tile.end);
    for (int pair = 0; pair < count; pair += kDepth) {
      const auto feature = [&](int d, int c) -> A {
        if (pair + d >= count || tile.in + c >= op.channels.in) return 0;
        return widen(op.input_row(memory.pairs.sources[pair + d], tile.group)[tile.in + c]);
      };
      const auto gradient = [&](int d, int c) -> A {
        if (pair + d >= count || tile.out + c >= op.channels.out) return 0;
        return widen(op.gradient_row(memory.pairs.targets[pair + d], tile.group)[tile.out + c]);
      };
      memory.operands.template accumulate<false>(sums, feature, gradient);
    }
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int in = tile.in + memory.operands.row() + i / 4;
    const int out = tile.out + memory.operands.column() + i % 4;
    if (in < op.channels.in && out < op.channels.out) {
      op.partial_row(tile.split, tile.offset, in, tile.group)[out] = sums[i / 4][i % 4];
    }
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
  Wide<T> sum = 0;
  for (int64_t column = op.map.split_begin(split, op.splits) + warp; column < end;
       column += kWarps) {
    const int32_t row = op.map.source(offset, column);
    if (row < 0) continue;
    sum += widen(*op.input_row(row, channel)) *
           widen(*op.gradient_row(op.map.target(column), channel));
  }
  Wide<T>* sums = shared_memory<Wide<T>>();
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (warp != 0 || !active) return;
  for (int other = 1; other < kWarps; ++other) sum += sums[other * kWarpSize + threadIdx.x];
  *op.partial_row(split, offset, 0, channel) = sum;
}

template <class T>
constexpr bool kHasTensorCores = !std::is_same_v<T, double>;

}  // namespace

void conv_forward(const Context& context, In features, In weight, int64_t offset_stride,
                  int64_t depth_stride, int64_t column_stride, In bias, In table, In order,
                  bool allow_tf32, int tile, Out partials, Out out) {
  const Map map(table, order, features.shape[0]);
  if (checked_channels(features, weight, bias, map, out).depthwise()) {
    return depthwise_forward(context, features, weight, bias, map, out);
  }
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    const Conv<T> op(features, weight, {offset_stride, depth_stride, column_stride}, bias, map,
                     out);
    if constexpr (kHasTensorCores<T>) {
      if ((sizeof(T) == 2 || allow_tf32) && tensor_forward(context, op, tile, partials)) return;
    }
    if (op.channels.out <= 32) {
      tiled_forward<T, 128, 32>(context, op);
    } else {
      tiled_forward<T, 64, 64>(context, op);
    }
  });
}

void conv_weight_gradient(const Context& context, In features, In grad_out, In table, In order,
                          bool allow_tf32, int tile, Out partials) {
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    const WeightGradient<T> op(features, grad_out, {table, order, features.shape[0]}, partials);
    if (op.channels.depthwise()) {
      const int64_t blocks = ceil_div(op.channels.groups, kWarpSize) * op.map.offsets * op.splits;
      const LaunchShape shape{unsigned(blocks), kBlockSize, kBlockSize * sizeof(Wide<T>)};
      return launch(context, depthwise_gradient_kernel<T>, shape, op);
    }
    if constexpr (kHasTensorCores<T>) {
      if ((sizeof(T) == 2 || allow_tf32) && tensor_weight_gradient(context, op, tile)) return;
    }
    const LaunchShape shape{WeightTile<kSide>::count(op), kBlockSize,
                            sizeof(GradientMemory<Wide<T>>)};
    launch(context, tiled_gradient_kernel<T>, shape, op);
  });
}

void sum_partials(const Context& context, In partials, Out out) {
  with_float_type(out, [&](auto zero) {
    for_each(context, out.size(), SumPartials<decltype(zero)>(partials, out));
  });
}

}  // namespace gridkit
