// Implicit GEMM on tensor cores. A block keeps 128 output rows in registers while it walks over the
// offsets that any of them has, and each warp skips those that 16 of its rows lack. Where there
// are too few rows to fill the GPU, gridDim.y blocks share a tile's offsets.
#include "sparse/tensor_tiles.h"

namespace gridkit {
namespace {

constexpr int kRows = kTensorThreads;

template <class T, int Columns>
struct Stage {
  T features[kRows][kStageDepth<T> + kChunk<T>];
  union {
    DepthRows<T, Columns> weights;
    T transposed[Columns][kStageDepth<T> + kChunk<T>];
  };

  static constexpr int kCount = Columns > 64 ? 2 : 3;
};

template <class T, int Columns>
class ForwardBlock {
 public:
  __device__ explicit ForwardBlock(const Conv<T>& op)
      : op_(op), tile_(op.channels), lane_(threadIdx.x % kWarpSize), row_(threadIdx.x - lane_) {}

  // Adds up to 32 offsets, from `first` on.
  __device__ __forceinline__ void accumulate(int first) {
    OffsetSets present = present_offsets<kTensorThreads>(op_.map, first, tile_.column + threadIdx.x,
                                                         shared_memory<uint32_t>());
    if (gridDim.y > 1) {
      uint32_t own = 0;
      for (int k = blockIdx.y; k < first + 32; k += gridDim.y)
        own |= k < first ? 0 : 1u << (k - first);
      present.block &= own;
    }
    const int in = op_.channels.in;
    Cursor loading{present.block, 0}, consuming{present.block, 0};
    fetch_sources(first, loading);
    const int steps = count_bits(present.block) * int(ceil_div(in, kStageDepth<T>));
    const auto produce = [&](int stage) {
      load(stages()[stage], first + trailing_zeros(loading.offsets), loading.channel,
           present.low & loading.bit(), present.high & loading.bit());
      // A step ahead of their use, which hides the wait for them.
      if (loading.advance(kStageDepth<T>, in)) fetch_sources(first, loading);
    };
    const auto consume = [&](int stage) {
      multiply(stages()[stage], in - consuming.channel, present.low & consuming.bit(),
               present.high & consuming.bit());
      consuming.advance(kStageDepth<T>, in);
    };
    pipeline<Stage<T, Columns>::kCount>(steps, produce, consume);
  }

  // The sums pass through shared memory, 16 rows a warp, so that they leave as whole chunks.
  __device__ __forceinline__ void store() const {
    using Row = T[Columns + 8];
    static_assert(sizeof(Row) * kRows / 2 <= sizeof(Stage<T, Columns>) * Stage<T, Columns>::kCount);
    Row* rows = shared_memory<Row>() + row_ / 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < Columns / 2; ++i) {
        const int c = i / 4 * 8 + lane_ % 4 * 2 + i % 2;
        const float sum = sums_[half][i / 4][i % 4] + op_.bias_at(tile_.group, tile_.channel + c);
        rows[lane_ / 4 + i % 4 / 2 * 8][c] = narrow<T>(sum);
      }
      __syncthreads();
      constexpr int kAcross = Columns / kChunk<T>;
      for (int item = lane_; item < 16 * kAcross; item += kWarpSize) {
        const int r = item / kAcross, c = item % kAcross * kChunk<T>;
        store_chunk(&rows[r][c], tile_.column + row_ + half * 16 + r, tile_.channel + c);
      }
      __syncthreads();
    }
  }

  // partials is [gridDim.y, columns, Cout].
  __device__ __forceinline__ void store_share(float* partials) const {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int64_t column = tile_.column + row_ + part * 8 + lane_ / 4;
      if (column >= op_.map.columns) continue;
      float* row = partials + (blockIdx.y * op_.map.columns + column) * op_.channels.all_out() +
                   tile_.group * op_.channels.out;
#pragma unroll
      for (int i = 0; i < Columns / 4; ++i) {
        const int channel = tile_.channel + i / 2 * 8 + lane_ % 4 * 2 + i % 2;
        if (channel < op_.channels.out) row[channel] = sums_[part / 2][i / 2][part % 2 * 2 + i % 2];
      }
    }
  }

 private:
  static __device__ Stage<T, Columns>* stages() { return shared_memory<Stage<T, Columns>>(); }

  // Four lanes share a row, and a thread loads from four of its warp's rows.
  __device__ int loaded_row(int i) const { return row_ + lane_ / 4 + i * 8; }

  __device__ __forceinline__ void fetch_sources(int first, Cursor cursor) {
    if (cursor.offsets == 0) return;
    const int k = first + trailing_zeros(cursor.offsets);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sources_[i] = op_.map.source_or_none(k, tile_.column + loaded_row(i), op_.map.columns);
    }
  }

  __device__ __forceinline__ void load(Stage<T, Columns>& stage, int k, int channel, bool low,
                                       bool high) const {
    const int in = op_.channels.in, out = op_.channels.out, part = lane_ % 4 * kChunk<T>;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (!(i < 2 ? low : high)) continue;
      stage_chunk(&stage.features[loaded_row(i)][part],
                  op_.input_row(larger(sources_[i], 0), tile_.group), channel + part,
                  sources_[i] < 0 ? 0 : in, is_chunked(op_.features, in));
    }
    const WeightStrides strides = op_.strides;
    const bool aligned =
        (strides.offset | (op_.is_transposed() ? strides.column : strides.depth)) % kChunk<T> == 0;
    if (!op_.is_transposed()) {
      return stage.weights.stage([&](int d) { return op_.weight_row(k, channel + d, tile_.group); },
                                 in - channel, tile_.channel, out,
                                 aligned && is_chunked(op_.weight, out));
    }
#pragma unroll
    for (int round = 0; round < Columns / 32; ++round) {
      const int c = round * 32 + threadIdx.x / 4;
      const bool exists = tile_.channel + c < out;
      const T* column = op_.weight_row(k, 0, 0) + (exists ? tile_.channel + c : 0) * strides.column;
      stage_chunk(&stage.transposed[c][part], column, channel + part, exists ? in : 0,
                  aligned && is_chunked(op_.weight, in));
    }
  }

  static __device__ __forceinline__ Fragment operand(const T* row) {
    Fragment words = load_matrices(row);
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (uint32_t& word : words.at) word = round_to_tf32(bit_cast<float>(word));
    }
    return words;
  }

  __device__ __forceinline__ Fragment features(const Stage<T, Columns>& stage, int half,
                                               int d) const {
    return operand(&stage.features[row_ + half * 16 + lane_ % 16][d + lane_ / 16 * kChunk<T>]);
  }

  __device__ __forceinline__ Fragment weights(const Stage<T, Columns>& stage, int d, int c) const {
    if (!op_.is_transposed()) return stage.weights.fragment(d, c);
    return operand(
        &stage.transposed[c + lane_ / 16 * 8 + lane_ % 8][d + lane_ / 8 % 2 * kChunk<T>]);
  }

  __device__ __forceinline__ void multiply(const Stage<T, Columns>& stage, int depth, bool low,
                                           bool high) {
#pragma unroll
    for (int d = 0; d < kStageDepth<T>; d += kMmaDepth<T>) {
      if (d >= depth || !(low || high)) continue;
      const Fragment first = low ? features(stage, 0, d) : Fragment{};
      const Fragment second = high ? features(stage, 1, d) : Fragment{};
#pragma unroll
      for (int c = 0; c < Columns; c += 16) {
        if (tile_.channel + c >= op_.channels.out) continue;
        const Fragment right = weights(stage, d, c);
        if (low) multiply_16_columns<T>(sums_[0] + c / 8, first, right);
        if (high) multiply_16_columns<T>(sums_[1] + c / 8, second, right);
      }
    }
  }

  __device__ __forceinline__ void store_chunk(const T* from, int64_t column, int channel) const {
    if (column >= op_.map.columns || channel >= op_.channels.out) return;
    T* to = op_.output_row(column, tile_.group) + channel;
    if (is_chunked(op_.out, op_.channels.out)) {
      *reinterpret_cast<Chunk<T>*>(to) = *reinterpret_cast<const Chunk<T>*>(from);
    } else {
#pragma unroll 1
      for (int e = 0; e < smaller(kChunk<T>, op_.channels.out - channel); ++e) to[e] = from[e];
    }
  }

  const Conv<T>& op_;
  const OutputTile<kRows, Columns> tile_;
  const int lane_, row_;  // row_ is the first of the warp's 32 rows.
  int32_t sources_[4] = {};
  float sums_[2][Columns / 8][4] = {};
};

template <class T, int Columns>
__global__ void __launch_bounds__(kTensorThreads, 1)
    tensor_forward_kernel(Conv<T> op, float* partials) {
  if constexpr (kCompiledArchitecture >= kTensorArchitecture) {
    ForwardBlock<T, Columns> block(op);
    for (int first = 0; first < op.map.offsets; first += 32) block.accumulate(first);
    partials == nullptr ? block.store() : block.store_share(partials);
  }
}

template <class T>
struct AddShares {
  Conv<T> op;
  const float* partials;
  int shares;

  __device__ void operator()(int64_t element) const {
    const int64_t width = op.channels.all_out(), column = element / width;
    const int channel = int(element - column * width);
    float sum = 0;
    for (int s = 0; s < shares; ++s) sum += partials[s * op.map.columns * width + element];
    if (op.bias != nullptr) sum += widen(op.bias[channel]);
    op.output_row(column, 0)[channel] = narrow<T>(sum);
  }
};

template <class T, int Columns>
bool start(const Context& context, const Conv<T>& op, Out partials) {
  const auto kernel = tensor_forward_kernel<T, Columns>;
  if (architecture_of(context, kernel) < kTensorArchitecture) return false;
  const int shares = partials.given() ? int(partials.shape[0]) : 1;
  const LaunchShape shape{dim3(OutputTile<kRows, Columns>::count(op.map, op.channels), shares),
                          kTensorThreads, sizeof(Stage<T, Columns>) * Stage<T, Columns>::kCount};
  launch(context, kernel, shape, op, partials.data<float>());
  for_each(context, partials.size() / shares, AddShares<T>{op, partials.data<float>(), shares});
  return true;
}

}  // namespace

template <class T>
bool tensor_forward(const Context& context, const Conv<T>& op, int width, Out partials) {
  if (width == 32) return start<T, 32>(context, op, partials);
  if (width == 64) return start<T, 64>(context, op, partials);
  if (width == 128) return start<T, 128>(context, op, partials);
  throw std::invalid_argument("expected a tile of 32, 64 or 128 channels");
}

template bool tensor_forward(const Context&, const Conv<Half>&, int, Out);
template bool tensor_forward(const Context&, const Conv<BFloat16>&, int, Out);
template bool tensor_forward(const Context&, const Conv<float>&, int, Out);

}  // namespace gridkit
