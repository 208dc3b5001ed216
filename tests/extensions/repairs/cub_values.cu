// Runs on the host. These are the values of CUB and Thrust up to 2.7.
#include <thrust/functional.h>

#include <cassert>
#include <cmath>
#include <cub/cub.cuh>

struct Halve {
  __host__ __device__ float operator()(int value) const { return value / 2.f; }
};

template <typename Operator>
void keeps_the_first_beside_a_nan(Operator choose) {
  assert(std::isnan(choose(NAN, 1.f)));
  assert(choose(1.f, NAN) == 1.f);
  assert(std::signbit(choose(-0.f, 0.f)) && !std::signbit(choose(0.f, -0.f)));
}

int main() {
  keeps_the_first_beside_a_nan(cub::Max());
  keeps_the_first_beside_a_nan(cub::Min());
  assert(cub::Max()(1, 2.5) == 2.5 && cub::Min()(3, 2.5) == 2.5);
  assert(cub::Sum()(1, 2.5) == 3.5 && cub::DivideAndRoundUp(2147483647, 2) == 1073741824);

  cub::CountingInputIterator<int> from_five(5);
  assert(from_five[2] == 7 && (from_five + 4) - from_five == 4);
  assert(cub::CountingInputIterator<unsigned char>(250)[10] == 4);
  assert(cub::ConstantInputIterator<float>(1.5f)[9] == 1.5f);
  // The iterator's type counts, not the one that the function returns.
  cub::TransformInputIterator<int, Halve, decltype(from_five)> halves(from_five, Halve());
  assert(*halves == 2 && halves[2] == 3);
  assert(thrust::identity<int>()(2.5) == 2);
}
