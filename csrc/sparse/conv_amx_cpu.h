// A bfloat16 convolution's products with AMX. It reads whole matrices, so the pairs' rows are first
// copied together. See "Products on the CPU" in docs/kernels.md.
#pragma once

#include "sparse/conv_cpu.h"

#if defined(__AVX512F__) && defined(__linux__)
#define GK_AMX
#include "common/amx.h"

namespace gridkit {

// With fewer channels, over half of each matrix would be padding.
inline bool amx_pays(Channels channels) { return channels.in >= amx::kSide && amx::usable(); }

// The first `count` of up to 32 values, and zeros after them.
GK_SHARED_FN __m512i load_some(const BFloat16* from, int64_t count) {
  return _mm512_maskz_loadu_epi16(count >= 32 ? ~0u : (1u << count) - 1, from);
}

// tile[slots[p]] += in[sources[p]] @ weights, for a batch of 16 p at a time. The weights are
// `steps` rows of V vectors, with two input channels in each lane. `staged` has room for two
// batches of input rows, which are `steps` lanes long.
template <int V>
__attribute__((noinline)) void multiply_amx(const BFloat16* in, int64_t in_stride, int channels,
                                            const int32_t* sources, const int32_t* slots, int count,
                                            const float* weights, int64_t steps, float* staged,
                                            float* tile) {
  using S = Simd<float>;
  constexpr int kRows = amx::kSide, kWidth = V * S::kLanes;
  alignas(64) float products[2][kRows * kWidth];
  const auto rows_of = [&](int batch) { return staged + batch % 2 * kRows * steps; };

  // The last batch is filled up with the last pair's row, and those products are dropped.
  const auto gather = [&](int batch) {
    float* to = rows_of(batch);
    for (int p = batch * kRows; p < (batch + 1) * kRows; ++p, to += steps) {
      const BFloat16* row = in + sources[smaller(p, count - 1)] * in_stride;
      const BFloat16* coming = in + sources[smaller(p + kRows, count - 1)] * in_stride;
      for (int c = 0; c < channels; c += 32) {
        __builtin_prefetch(coming + c);
        _mm512_store_si512(to + c / 2, load_some(row + c, channels - c));
      }
    }
  };
  const auto scatter = [&](int batch) {
    const float* from = products[batch % 2];
    for (int p = batch * kRows; p < smaller(count, (batch + 1) * kRows); ++p, from += kWidth) {
      float* to = tile + int64_t(slots[p]) * kWidth;
      GK_UNROLL
      for (int c = 0; c < kWidth; c += S::kLanes)
        S::store(to + c, S::load(to + c) + S::load(from + c));
    }
  };

  // Values reach and leave AMX only through memory, and reading them at once would wait for the
  // stores. So rows are gathered a batch early, and products scattered a batch late.
  const amx::Registers registers;
  const int batches = int(ceil_div(count, kRows));
  gather(0);
  for (int batch = 0; batch < batches; ++batch) {
    if (batch + 1 < batches) gather(batch + 1);
    registers.multiply<V>(rows_of(batch), steps, weights, kWidth, steps, products[batch % 2]);
    if (batch > 0) scatter(batch - 1);
  }
  scatter(batches - 1);
}

}  // namespace gridkit
#endif
