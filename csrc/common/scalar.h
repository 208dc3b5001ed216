// Scalar types and the arithmetic whose rounding must be the same on every device.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define GK_SHARED_FN __host__ __device__ __forceinline__
#else
#define GK_SHARED_FN inline __attribute__((always_inline))
#endif

namespace gridkit {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The type in which values stored as T are computed and accumulated.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class To, class From>
GK_SHARED_FN To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

GK_SHARED_FN float widen(float x) { return x; }
GK_SHARED_FN double widen(double x) { return x; }
GK_SHARED_FN float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

// The host conversions use selects and no branches, so that loops over them vectorise.
GK_SHARED_FN float widen(Half x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  const uint32_t bits = x.bits, magnitude = bits & 0x7fff;
  const uint32_t rebiased = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(magnitude)) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400 ? subnormal : rebiased) | (bits & 0x8000) << 16);
#endif
}

// Rounds to the nearest T, ties to even.
template <class T>
GK_SHARED_FN T narrow(Wide<T> x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const uint32_t bits = bit_cast<uint32_t>(x);
    const uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return {uint16_t((bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : rounded)};
  } else if constexpr (std::is_same_v<T, Half>) {
#ifdef __CUDA_ARCH__
    return {__half_as_ushort(__float2half_rn(x))};
#else
    const uint32_t bits = bit_cast<uint32_t>(x), magnitude = bits & 0x7fffffff;
    const uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Adding 0.5 leaves the value's multiples of 2^-24 in the low bits, correctly rounded.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
    const uint32_t finite = magnitude < 113u << 23 ? subnormal : normal;
    const uint32_t special = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    return {uint16_t((magnitude >= 0x477ff000 ? special : finite) | (bits >> 16 & 0x8000))};
#endif
  } else {
    return x;
  }
}

// A product that is never fused with a following sum. nvcc fuses by default, which moves points
// that lie on a cell's face into another cell. Host code is built with -ffp-contract=off.
template <class A>
GK_SHARED_FN A rounded_product(A a, A b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<A, float>) {
    return __fmul_rn(a, b);
  } else {
    return __dmul_rn(a, b);
  }
#else
  return a * b;
#endif
}

// The caller has checked that x fits in an int.
template <class A>
GK_SHARED_FN int floor_to_int(A x) {
  const int truncated = int(x);
  return truncated - (x < A(truncated));
}

// Of a word that is not 0.
GK_SHARED_FN int trailing_zeros(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __ffs(bits) - 1;
#else
  return __builtin_ctz(bits);
#endif
}

GK_SHARED_FN int count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

// Turns regular numbers into ones that look random.
GK_SHARED_FN uint64_t scramble(uint64_t linear) {
  const uint64_t mixed = (linear ^ linear >> 32) * 0xd6e8feb86659fd93u;
  return mixed ^ mixed >> 32;
}

// False for NaN.
template <class A>
GK_SHARED_FN bool within(A x, A low, A high) {
  return (x >= low) & (x <= high);
}

template <class I>
GK_SHARED_FN constexpr I smaller(I a, I b) {
  return b < a ? b : a;
}

template <class I>
GK_SHARED_FN constexpr I larger(I a, I b) {
  return a < b ? b : a;
}

GK_SHARED_FN constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

GK_SHARED_FN constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace gridkit
