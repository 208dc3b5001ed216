// Leaves out the products with a feature of zero, which after a ReLU are about half of them. See
// "Products on the CPU" in docs/kernels.md.
#pragma once

#include "sparse/conv_cpu.h"

namespace gridkit {

// The terms of one sum have a bit each in a word.
constexpr int kTerms = 64;
// A term's row needs this many vectors to keep the processor busy.
constexpr int kTermVectors = smaller(8, 256 / kVectorBytes);

// to += the sum of factors[t * kFactorStride] * rows[t], for each bit t of `terms`.
template <int V, int kFactorStride>
GK_SHARED_FN void add_terms(uint64_t terms, const float* factors, const float* rows, float* to) {
  using S = Simd<float>;
  S::Vector sums[V];
  GK_UNROLL
  for (int v = 0; v < V; ++v) sums[v] = S::Vector{};
  for (; terms != 0; terms &= terms - 1) {
    const uint64_t term = __builtin_ctzll(terms);
    const float factor = factors[term * kFactorStride], *row = rows + term * V * S::kLanes;
    GK_UNROLL
    for (int v = 0; v < V; ++v)
      sums[v] = S::multiply_add(factor, S::load(row + v * S::kLanes), sums[v]);
  }
  GK_UNROLL
  for (int v = 0; v < V; ++v) S::store(to + v * S::kLanes, S::load(to + v * S::kLanes) + sums[v]);
}

// A bit for each of up to kTerms values that is not zero. They fill whole vectors.
GK_SHARED_FN uint64_t nonzero_bits(const float* values, int count) {
  using S = Simd<float>;
  uint64_t bits = 0;
  GK_UNROLL
  for (int at = 0; at < kTerms; at += S::kLanes) {
    if (at < count) bits |= uint64_t{lanes_where(S::load(values + at) != 0)} << at;
  }
  return bits;
}

// Zero times infinity is NaN, so a product may be left out only if its other factor is finite.
inline bool all_finite(const float* values, int64_t count) {
  uint32_t largest = 0;
  for (int64_t at = 0; at < count; ++at) {
    largest = larger(largest, bit_cast<uint32_t>(values[at]) & 0x7fffffff);
  }
  return largest < 0x7f800000;
}

// Judged by a sample that depends on nothing but the features' shape.
inline bool skipping_pays(const float* features, const Map& map, Channels channels) {
  constexpr int kLanes = Simd<float>::kLanes, kSample = 512;
  if (map.columns <= kFewRows || map.rows == 0) return false;
  if (channels.in % kLanes != 0 || channels.in < kTerms / 2 || channels.out % kLanes != 0)
    return false;
  const int64_t size = map.rows * channels.all_in();
  int nonzero = 0;
  for (int draw = 0; draw < kSample; ++draw) nonzero += features[scramble(draw + 1) % size] != 0;
  // A term takes about as long in a narrow block, and somewhat longer than in the other kernels.
  const double share = smaller(1.0, double(channels.out) / (kTermVectors * kLanes));
  return nonzero < 0.65 * share * kSample;
}

}  // namespace gridkit
