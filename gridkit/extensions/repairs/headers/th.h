// TH's BLAS on the CPU, through ATen. Matrices are column-major.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include <cfloat>
#include <climits>
#include <cstring>

#include "th_errors.h"

namespace gridkit_compat {

// A view of op(data) with these sizes. As in TH, `ld` means nothing for a single column.
template <typename T>
at::Tensor matrix(char op, const T* data, int64_t rows, int64_t columns, int64_t ld) {
  const bool transposed = op != 'n' && op != 'N';
  return at::from_blob(const_cast<T*>(data), {rows, columns},
                       {transposed ? ld : 1, transposed ? 1 : ld},
                       at::TensorOptions(c10::CppTypeToScalarType<T>::value));
}

template <typename T>
at::Tensor strided(const T* data, int64_t size, int64_t step) {
  return matrix('n', data, 1, size, step).select(0, 0);
}

template <typename T>
void cpu_gemm(char op_a, char op_b, int64_t m, int64_t n, int64_t k, T alpha, const T* a,
              int64_t lda, const T* b, int64_t ldb, T beta, T* c, int64_t ldc) {
  matrix('n', c, m, n, ldc)
      .addmm_(matrix(op_a, a, m, k, lda), matrix(op_b, b, k, n, ldb), beta, alpha);
}

// Here m and n are the sizes of `a` as it is stored.
template <typename T>
void cpu_gemv(char op, int64_t m, int64_t n, T alpha, const T* a, int64_t lda, const T* x,
              int64_t incx, T beta, T* y, int64_t incy) {
  if (m == 0 || n == 0) return;  // BLAS does not scale y then.
  if (op != 'n' && op != 'N') std::swap(m, n);
  strided(y, m, incy).addmv_(matrix(op, a, m, n, lda), strided(x, n, incx), beta, alpha);
}

template <typename T>
void cpu_axpy(int64_t n, T alpha, const T* x, int64_t incx, T* y, int64_t incy) {
  if (alpha == 0) return;  // BLAS does not read x then, which may hold a NaN.
  strided(y, n, incy).add_(strided(x, n, incx), alpha);
}

template <typename T>
T cpu_dot(int64_t n, const T* x, int64_t incx, const T* y, int64_t incy) {
  return strided(x, n, incx).dot(strided(y, n, incy)).template item<T>();
}

}  // namespace gridkit_compat

#define THFloatBlas_gemm ::gridkit_compat::cpu_gemm<float>
#define THFloatBlas_gemv ::gridkit_compat::cpu_gemv<float>
#define THFloatBlas_axpy ::gridkit_compat::cpu_axpy<float>
#define THFloatBlas_dot ::gridkit_compat::cpu_dot<float>
#define THDoubleBlas_gemm ::gridkit_compat::cpu_gemm<double>
#define THDoubleBlas_gemv ::gridkit_compat::cpu_gemv<double>
#define THDoubleBlas_axpy ::gridkit_compat::cpu_axpy<double>
#define THDoubleBlas_dot ::gridkit_compat::cpu_dot<double>
