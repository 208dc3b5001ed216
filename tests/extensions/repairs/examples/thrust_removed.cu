#include <thrust/functional.h>

struct Square : thrust::unary_function<float, float> {
  __host__ __device__ result_type operator()(float x) const { return x * x; }
};

__global__ void square(float* x) { *x = Square()(thrust::identity<float>()(*x)); }
