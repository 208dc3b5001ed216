// A GPU's thread moves memory fastest in aligned chunks of 16 bytes.
#pragma once

#include "common/device.h"

namespace gridkit {

template <class T>
constexpr int kChunk = 16 / sizeof(T);  // The elements of one.

// Neighbouring elements, which are read and written with as few accesses as possible.
template <class T, int Count>
struct alignas(smaller<size_t>(16, Count * sizeof(T))) Run {
  T at[Count];

  static __device__ __forceinline__ Run read(const T* from) {
    return *reinterpret_cast<const Run*>(from);
  }
};

template <class T>
using Chunk = Run<T, kChunk<T>>;

GK_SHARED_FN bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

template <class T>
GK_SHARED_FN bool is_chunked(const T* address, int length) {
  return is_aligned(address) && length % kChunk<T> == 0;
}

template <class T>
int whole_chunks(int length) {
  return int(ceil_div(length, kChunk<T>)) * kChunk<T>;
}

// The sums of the channels that make one chunk of T.
template <class T>
using Sums = Run<Wide<T>, kChunk<T>>;

// Reads the first `count` values of a run, or all at once if it is `chunked`. The others are zero.
template <int Count, class U>
__device__ __forceinline__ Run<U, Count> read_run(const U* from, int count, bool chunked) {
  if (chunked) return Run<U, Count>::read(from);
  Run<U, Count> values{};
#pragma unroll
  for (int e = 0; e < Count; ++e) {
    if (e < count) values.at[e] = from[e];
  }
  return values;
}

template <class U, int Count>
__device__ __forceinline__ void write_run(U* to, const Run<U, Count>& values, int count,
                                          bool chunked) {
  if (chunked) {
    *reinterpret_cast<Run<U, Count>*>(to) = values;
    return;
  }
#pragma unroll
  for (int e = 0; e < Count; ++e) {
    if (e < count) to[e] = values.at[e];
  }
}

template <class T>
__device__ __forceinline__ Sums<T> read_wide(const T* from, int count, bool chunked) {
  const Chunk<T> values = read_run<kChunk<T>>(from, count, chunked);
  Sums<T> wide;
#pragma unroll
  for (int e = 0; e < kChunk<T>; ++e) wide.at[e] = widen(values.at[e]);
  return wide;
}

// As U, which is T or its wide type.
template <class U, class A, int Count>
__device__ __forceinline__ void write_sums(U* to, const Run<A, Count>& sums, int count,
                                           bool chunked) {
  Run<U, Count> values;
#pragma unroll
  for (int e = 0; e < Count; ++e) values.at[e] = narrow<U>(sums.at[e]);
  write_run(to, values, count, chunked);
}

}  // namespace gridkit
