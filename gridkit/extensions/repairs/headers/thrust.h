// What Thrust 3 removed.
#pragma once

#include <thrust/functional.h>
#include <thrust/version.h>

#if THRUST_VERSION >= 300000
THRUST_NAMESPACE_BEGIN

template <typename Argument, typename Result>
struct unary_function {
  using argument_type = Argument;
  using result_type = Result;
};

template <typename First, typename Second, typename Result>
struct binary_function {
  using first_argument_type = First;
  using second_argument_type = Second;
  using result_type = Result;
};

// Unlike cuda::std::identity, it converts to T.
template <typename T = void>
struct identity : unary_function<T, T> {
  __host__ __device__ constexpr const T& operator()(const T& value) const { return value; }
  __host__ __device__ constexpr T& operator()(T& value) const { return value; }
  __host__ __device__ constexpr T operator()(T&& value) const { return static_cast<T&&>(value); }
};

template <>
struct identity<void> : ::cuda::std::identity {};

THRUST_NAMESPACE_END
#endif
