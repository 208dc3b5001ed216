// Vectors as wide as the instruction set of this binary allows.
#pragma once

#include "common/scalar.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define GK_UNROLL _Pragma("GCC unroll 16")

namespace gridkit {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kVectorRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kVectorRegisters = 16;
#else
constexpr int kVectorBytes = 16, kVectorRegisters = 16;
#endif

// Two factors that one instruction multiplies by two others, and adds to a float.
struct BFloat16Pair {
  BFloat16 low, high;
};

// Older compilers do not know the instruction.
#if defined(__AVX512F__) && (__GNUC__ >= 11 || __clang_major__ >= 10)
constexpr bool kCompilesPairs = true;

// Intel's processors have the instruction too, but run it more slowly than floats.
inline bool multiplies_pairs() {
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
}

// Each lane of `b` holds a pair. The intrinsic would need a target attribute on every template
// that it is inlined into, and so on their instances for other types too.
GK_SHARED_FN __m512 multiply_add_pairs(const BFloat16Pair& pair, __m512 b, __m512 c) {
  int32_t bits;
  memcpy(&bits, &pair, sizeof bits);
  const __m512i a = _mm512_set1_epi32(bits);
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}
#else
constexpr bool kCompilesPairs = false;
inline bool multiplies_pairs() { return false; }
#endif

template <class A>
struct Simd {
  typedef A Vector __attribute__((vector_size(kVectorBytes)));
  static constexpr int kLanes = kVectorBytes / sizeof(A);

  // Not memcpy, for which GCC moves arrays of vectors from registers to the stack.
  typedef A Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(A)), may_alias));
  static GK_SHARED_FN Vector load(const A* from) {
    return *reinterpret_cast<const Unaligned*>(from);
  }
  static GK_SHARED_FN void store(A* to, Vector vector) {
    *reinterpret_cast<Unaligned*>(to) = vector;
  }

  // Spelled out, because the compiler is told not to fuse on its own.
  static GK_SHARED_FN Vector multiply_add(A scalar, Vector b, Vector c) {
    const Vector a = scalar - Vector{};
#if defined(__AVX512F__)
    if constexpr (std::is_same_v<A, float>) return _mm512_fmadd_ps(a, b, c);
    if constexpr (std::is_same_v<A, double>) return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
    if constexpr (std::is_same_v<A, float>) return _mm256_fmadd_ps(a, b, c);
    if constexpr (std::is_same_v<A, double>) return _mm256_fmadd_pd(a, b, c);
#endif
    return a * b + c;
  }

  template <class Pair, class = std::enable_if_t<std::is_same_v<Pair, BFloat16Pair>>>
  static GK_SHARED_FN Vector multiply_add(const Pair& pair, Vector b, Vector c) {
    return multiply_add_pairs(pair, b, c);
  }
};

// A bit for each lane in which a comparison of two vectors holds.
template <class Mask>
GK_SHARED_FN uint32_t lanes_where(Mask mask) {
  constexpr int kLanes = sizeof mask / sizeof mask[0];
#if defined(__AVX512F__)
  return kLanes == 16 ? _mm512_movepi32_mask(__m512i(mask)) : _mm512_movepi64_mask(__m512i(mask));
#elif defined(__AVX2__)
  return kLanes == 8 ? _mm256_movemask_ps(__m256(mask)) : _mm256_movemask_pd(__m256d(mask));
#else
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= mask[lane] & 1 << lane;
  return bits;
#endif
}

// Room that keep_present needs after its outputs.
constexpr int kCompactionSlack = 16;

// Writes the entries from 0 to below `limit`, and their positions. Returns how many there are.
inline int keep_present(const int32_t* entries, int count, uint32_t limit, int32_t* kept,
                        int32_t* positions) {
  int found = 0, at = 0;
#ifdef __AVX512F__
  const __m512i steps = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  for (; at + 16 <= count; at += 16) {
    const __m512i some = _mm512_loadu_si512(entries + at);
    const __m512i where = _mm512_add_epi32(steps, _mm512_set1_epi32(at));
    const __mmask16 present = _mm512_cmplt_epu32_mask(some, _mm512_set1_epi32(limit));
    _mm512_storeu_si512(kept + found, _mm512_mask_compress_epi32(some, present, some));
    _mm512_storeu_si512(positions + found, _mm512_mask_compress_epi32(where, present, where));
    found += __builtin_popcount(present);
  }
#endif
  for (; at < count; ++at) {
    kept[found] = entries[at], positions[found] = at;
    found += uint32_t(entries[at]) < limit;
  }
  return found;
}

// Writes first + the place of each bit that is set, with the same room after them.
inline int list_bits(uint32_t bits, int first, int32_t* positions) {
#ifdef __AVX512F__
  const __m512i steps = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  for (int half = 0; half < 32; half += 16) {
    const __m512i where = _mm512_add_epi32(steps, _mm512_set1_epi32(first + half));
    const int before = half ? __builtin_popcount(bits & 0xffff) : 0;
    _mm512_storeu_si512(positions + before,
                        _mm512_mask_compress_epi32(where, __mmask16(bits >> half), where));
  }
  return __builtin_popcount(bits);
#else
  int found = 0;
  for (; bits != 0; bits &= bits - 1) positions[found++] = first + trailing_zeros(bits);
  return found;
#endif
}

template <class T>
constexpr int64_t kLine = 64 / sizeof(T);

template <class T>
GK_SHARED_FN void prefetch_row(const T* row, int64_t count) {
  for (int64_t at = 0; at < count; at += kLine<T>) __builtin_prefetch(row + at);
}

}  // namespace gridkit
