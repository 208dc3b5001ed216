// THC's wrappers of cuBLAS: column-major, on torch's handle and so on the current stream.
// cuBLAS needs no flag for the linker, since it is loaded with libtorch_cuda.
#pragma once

#include <ATen/cuda/CUDAContextLight.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <climits>

#include "th_errors.h"

#ifndef THCublasCheck
#define THCublasCheck(call)                                                          \
  do {                                                                               \
    const cublasStatus_t gridkit_status = (call);                                    \
    if (gridkit_status != CUBLAS_STATUS_SUCCESS)                                     \
      THError("cublas runtime error : status %d", static_cast<int>(gridkit_status)); \
  } while (false)
#endif

namespace gridkit_compat {

inline int blas_int(int64_t value) {
  if (value > INT_MAX) THError("cuBLAS takes sizes up to %d, found %ld", INT_MAX, long(value));
  return static_cast<int>(value);
}

inline cublasOperation_t blas_op(char op) {
  if (op == 'n' || op == 'N') return CUBLAS_OP_N;
  if (op == 't' || op == 'T') return CUBLAS_OP_T;
  if (op == 'c' || op == 'C') return CUBLAS_OP_C;
  THError("trans must be one of: t, n, c");
}

// The leading dimension of a matrix that has these sizes after `op`. Callers pass anything for
// a single column, where it means nothing, but cuBLAS checks it all the same.
inline int blas_ld(char op, int64_t rows, int64_t columns, int64_t ld) {
  if (blas_op(op) != CUBLAS_OP_N) std::swap(rows, columns);
  return blas_int(columns <= 1 ? std::max<int64_t>(rows, 1) : ld);
}

// In each of these, `call` is the cuBLAS function for T.
template <typename T, auto call>
void cuda_gemm(char op_a, char op_b, int64_t m, int64_t n, int64_t k, T alpha, const T* a,
               int64_t lda, const T* b, int64_t ldb, T beta, T* c, int64_t ldc) {
  THCublasCheck(call(at::cuda::getCurrentCUDABlasHandle(), blas_op(op_a), blas_op(op_b),
                     blas_int(m), blas_int(n), blas_int(k), &alpha, a, blas_ld(op_a, m, k, lda), b,
                     blas_ld(op_b, k, n, ldb), &beta, c, blas_ld('n', m, n, ldc)));
}

// Half is stored, and float is computed in.
inline void cuda_half_gemm(char op_a, char op_b, int64_t m, int64_t n, int64_t k, float alpha,
                           const c10::Half* a, int64_t lda, const c10::Half* b, int64_t ldb,
                           float beta, c10::Half* c, int64_t ldc) {
  THCublasCheck(cublasSgemmEx(at::cuda::getCurrentCUDABlasHandle(), blas_op(op_a), blas_op(op_b),
                              blas_int(m), blas_int(n), blas_int(k), &alpha, a, CUDA_R_16F,
                              blas_ld(op_a, m, k, lda), b, CUDA_R_16F, blas_ld(op_b, k, n, ldb),
                              &beta, c, CUDA_R_16F, blas_ld('n', m, n, ldc)));
}

template <typename T, auto call>
void cuda_gemm_batched(char op_a, char op_b, int64_t m, int64_t n, int64_t k, T alpha,
                       const T* const* a, int64_t lda, const T* const* b, int64_t ldb, T beta,
                       T* const* c, int64_t ldc, int64_t batches) {
  THCublasCheck(call(at::cuda::getCurrentCUDABlasHandle(), blas_op(op_a), blas_op(op_b),
                     blas_int(m), blas_int(n), blas_int(k), &alpha, a, blas_ld(op_a, m, k, lda), b,
                     blas_ld(op_b, k, n, ldb), &beta, c, blas_ld('n', m, n, ldc),
                     blas_int(batches)));
}

template <typename T, auto call>
void cuda_gemm_strided(char op_a, char op_b, int64_t m, int64_t n, int64_t k, T alpha, const T* a,
                       int64_t lda, int64_t stride_a, const T* b, int64_t ldb, int64_t stride_b,
                       T beta, T* c, int64_t ldc, int64_t stride_c, int64_t batches) {
  THCublasCheck(call(at::cuda::getCurrentCUDABlasHandle(), blas_op(op_a), blas_op(op_b),
                     blas_int(m), blas_int(n), blas_int(k), &alpha, a, blas_ld(op_a, m, k, lda),
                     stride_a, b, blas_ld(op_b, k, n, ldb), stride_b, &beta, c,
                     blas_ld('n', m, n, ldc), stride_c, blas_int(batches)));
}

// Here m and n are the sizes of `a` as it is stored.
template <typename T, auto call>
void cuda_gemv(char op, int64_t m, int64_t n, T alpha, const T* a, int64_t lda, const T* x,
               int64_t incx, T beta, T* y, int64_t incy) {
  THCublasCheck(call(at::cuda::getCurrentCUDABlasHandle(), blas_op(op), blas_int(m), blas_int(n),
                     &alpha, a, blas_ld('n', m, n, lda), x, blas_int(incx), &beta, y,
                     blas_int(incy)));
}

template <typename T, auto call>
void cuda_ger(int64_t m, int64_t n, T alpha, const T* x, int64_t incx, const T* y, int64_t incy,
              T* a, int64_t lda) {
  THCublasCheck(call(at::cuda::getCurrentCUDABlasHandle(), blas_int(m), blas_int(n), &alpha, x,
                     blas_int(incx), y, blas_int(incy), a, blas_ld('n', m, n, lda)));
}

template <typename T, auto call>
T cuda_dot(int64_t n, const T* x, int64_t incx, const T* y, int64_t incy) {
  if (n == 1) incx = incy = 1;
  T result;
  THCublasCheck(call(at::cuda::getCurrentCUDABlasHandle(), blas_int(n), x, blas_int(incx), y,
                     blas_int(incy), &result));
  return result;
}

}  // namespace gridkit_compat

// Macros, so that `state` is never read: it is often declared and defined nowhere.
#define THCudaBlas_Hgemm(state, ...) ::gridkit_compat::cuda_half_gemm(__VA_ARGS__)
#define THCudaBlas_Sgemm(state, ...) (::gridkit_compat::cuda_gemm<float, cublasSgemm>(__VA_ARGS__))
#define THCudaBlas_Dgemm(state, ...) (::gridkit_compat::cuda_gemm<double, cublasDgemm>(__VA_ARGS__))
#define THCudaBlas_SgemmBatched(state, ...) \
  (::gridkit_compat::cuda_gemm_batched<float, cublasSgemmBatched>(__VA_ARGS__))
#define THCudaBlas_DgemmBatched(state, ...) \
  (::gridkit_compat::cuda_gemm_batched<double, cublasDgemmBatched>(__VA_ARGS__))
#define THCudaBlas_SgemmStridedBatched(state, ...) \
  (::gridkit_compat::cuda_gemm_strided<float, cublasSgemmStridedBatched>(__VA_ARGS__))
#define THCudaBlas_DgemmStridedBatched(state, ...) \
  (::gridkit_compat::cuda_gemm_strided<double, cublasDgemmStridedBatched>(__VA_ARGS__))
#define THCudaBlas_Sgemv(state, ...) (::gridkit_compat::cuda_gemv<float, cublasSgemv>(__VA_ARGS__))
#define THCudaBlas_Dgemv(state, ...) (::gridkit_compat::cuda_gemv<double, cublasDgemv>(__VA_ARGS__))
#define THCudaBlas_Sger(state, ...) (::gridkit_compat::cuda_ger<float, cublasSger>(__VA_ARGS__))
#define THCudaBlas_Dger(state, ...) (::gridkit_compat::cuda_ger<double, cublasDger>(__VA_ARGS__))
#define THCudaBlas_Sdot(state, ...) (::gridkit_compat::cuda_dot<float, cublasSdot>(__VA_ARGS__))
#define THCudaBlas_Ddot(state, ...) (::gridkit_compat::cuda_dot<double, cublasDdot>(__VA_ARGS__))
