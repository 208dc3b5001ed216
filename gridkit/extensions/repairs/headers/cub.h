// What CUB 3 removed.
#pragma once

#include <thrust/iterator/constant_iterator.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/discard_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cub/cub.cuh>

#if CUB_VERSION >= 300000
#include <cuda/std/functional>
#include <cuda/std/type_traits>

#define CUB_MAX(a, b) (((b) > (a)) ? (b) : (a))
#define CUB_MIN(a, b) (((b) < (a)) ? (b) : (a))

CUB_NAMESPACE_BEGIN

using Sum = ::cuda::std::plus<>;
using Difference = ::cuda::std::minus<>;
using Division = ::cuda::std::divides<>;
using Equality = ::cuda::std::equal_to<>;
using Inequality = ::cuda::std::not_equal_to<>;

// With a NaN on either side they return `a`, as up to CUB 2.7. What cuda::maximum and
// cuda::minimum return then depends on the version of CUDA.
struct Max {
  template <typename A, typename B>
  __host__ __device__ constexpr ::cuda::std::common_type_t<A, B> operator()(const A& a,
                                                                            const B& b) const {
    return CUB_MAX(a, b);
  }
};

struct Min {
  template <typename A, typename B>
  __host__ __device__ constexpr ::cuda::std::common_type_t<A, B> operator()(const A& a,
                                                                            const B& b) const {
    return CUB_MIN(a, b);
  }
};

template <typename T, typename Offset = ptrdiff_t>
using CountingInputIterator = THRUST_NS_QUALIFIER::counting_iterator<T>;
template <typename T, typename Offset = ptrdiff_t>
using ConstantInputIterator = THRUST_NS_QUALIFIER::constant_iterator<T>;
template <typename T, typename Convert, typename Input, typename Offset = ptrdiff_t>
using TransformInputIterator = THRUST_NS_QUALIFIER::transform_iterator<Convert, Input, T, T>;
template <typename Offset = ptrdiff_t>
using DiscardOutputIterator = THRUST_NS_QUALIFIER::discard_iterator<>;

template <typename T, typename Divisor>
__host__ __device__ constexpr T DivideAndRoundUp(T n, Divisor d) {
  return static_cast<T>(n / d + (n % d != 0));
}

__device__ inline unsigned LaneId() {
  unsigned lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

__device__ inline void CTA_SYNC() { __syncthreads(); }

CUB_NAMESPACE_END
#endif
