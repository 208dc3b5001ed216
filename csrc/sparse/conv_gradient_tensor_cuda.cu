// The weight gradient on tensor cores: features^T @ gradients over the pairs of one offset, which a
// block compacts as it goes. Each of its four warps keeps a quarter of the tile.
#include "sparse/tensor_tiles.h"

namespace gridkit {
namespace {

constexpr int kStages = 3;

template <class T, int Side>
struct GradientMemory {
  PairList pairs;
  DepthRows<T, Side> features[kStages], gradients[kStages];
};

template <class T, int Side>
__device__ __forceinline__ void sum_tile(const WeightGradient<T>& op) {
  constexpr int kQuarter = Side / 2;
  auto& memory = *shared_memory<GradientMemory<T, Side>>();
  const WeightTile<Side> tile(op);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int top = warp / 2 * kQuarter, left = warp % 2 * kQuarter;
  const int in = op.channels.in, out = op.channels.out;
  float sums[kQuarter / 16][kQuarter / 8][4] = {};

  const auto consume = [&](int stage) {
    if (tile.in + top >= in || tile.out + left >= out) return;
#pragma unroll
    for (int d = 0; d < kStageDepth<T>; d += kMmaDepth<T>) {
      Fragment gradients[kQuarter / 16];
#pragma unroll
      for (int c = 0; c < kQuarter / 16; ++c) {
        gradients[c] = memory.gradients[stage].fragment(d, left + c * 16);
      }
#pragma unroll
      for (int r = 0; r < kQuarter / 16; ++r) {
        // A left-hand fragment is the transpose of a right-hand one, in another register order.
        const Fragment x = memory.features[stage].fragment(d, top + r * 16);
        const Fragment features{{x.at[0], x.at[2], x.at[1], x.at[3]}};
#pragma unroll
        for (int c = 0; c < kQuarter / 16; ++c) {
          if (tile.in + top + r * 16 >= in || tile.out + left + c * 16 >= out) continue;
          multiply_16_columns<T>(sums[r] + 2 * c, features, gradients[c]);
        }
      }
    }
  };

  for (int64_t begin = tile.begin; begin < tile.end; begin += PairList::kColumns) {
    PairList& pairs = memory.pairs;
    const int count = pairs.collect<kTensorThreads>(op.map, tile.offset, begin, tile.end);
    int pair = 0;
    const auto produce = [&](int stage) {
      const auto source = [&](int d) { return op.input_row(pairs.sources[pair + d], tile.group); };
      const auto target = [&](int d) {
        return op.gradient_row(pairs.targets[pair + d], tile.group);
      };
      memory.features[stage].stage(source, count - pair, tile.in, in, is_chunked(op.features, in));
      memory.gradients[stage].stage(target, count - pair, tile.out, out,
                                    is_chunked(op.grad_out, out));
      pair += kStageDepth<T>;
    };
    pipeline<kStages>(int(ceil_div(count, kStageDepth<T>)), produce, consume);
  }

#pragma unroll
  for (int r = 0; r < kQuarter / 16; ++r) {
#pragma unroll
    for (int i = 0; i < kQuarter / 2; ++i) {
      const int row = tile.in + top + r * 16 + lane / 4 + i % 4 / 2 * 8;
      const int column = tile.out + left + i / 4 * 8 + lane % 4 * 2 + i % 2;
      if (row < in && column < out) {
        op.partial_row(tile.split, tile.offset, row, tile.group)[column] = sums[r][i / 4][i % 4];
      }
    }
  }
}

template <class T, int Side>
__global__ void __launch_bounds__(kTensorThreads, 1) tensor_gradient_kernel(WeightGradient<T> op) {
  if constexpr (kCompiledArchitecture >= kTensorArchitecture) sum_tile<T, Side>(op);
}

template <class T, int Side>
bool start(const Context& context, const WeightGradient<T>& op) {
  const auto kernel = tensor_gradient_kernel<T, Side>;
  if (architecture_of(context, kernel) < kTensorArchitecture) return false;
  const LaunchShape shape{WeightTile<Side>::count(op), kTensorThreads,
                          sizeof(GradientMemory<T, Side>)};
  launch(context, kernel, shape, op);
  return true;
}

}  // namespace

template <class T>
bool tensor_weight_gradient(const Context& context, const WeightGradient<T>& op, int side) {
  if (side == 32) return start<T, 32>(context, op);
  if (side == 64) return start<T, 64>(context, op);
  throw std::invalid_argument("expected a tile with a side of 32 or 64");
}

template bool tensor_weight_gradient(const Context&, const WeightGradient<Half>&, int);
template bool tensor_weight_gradient(const Context&, const WeightGradient<BFloat16>&, int);
template bool tensor_weight_gradient(const Context&, const WeightGradient<float>&, int);

}  // namespace gridkit
