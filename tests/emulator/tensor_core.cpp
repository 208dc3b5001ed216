// The arithmetic of mma. It touches registers only, so it is compiled without sanitizers.
#include "emulator.h"
#include "fragments.h"

namespace emulator {
namespace {

// Lanes resume in order after an exchange, so the first can work for all before another warp runs.
float products[16][8];
int64_t issued = 0;

void multiply(const Offer* offers, int packed) {
  float left[16][16], right[16][8];
  for (int lane = 0; lane < 32; ++lane) {
    const float* values = reinterpret_cast<const Operands*>(offers + lane)->values;
    for (int value = 0; value < 4 * packed; ++value) {
      const Element at = left_element(lane, value, packed);
      left[at.row][at.column] = values[value];
    }
    for (int value = 0; value < 2 * packed; ++value) {
      const Element at = right_element(lane, value, packed);
      right[at.row][at.column] = values[4 * packed + value];
    }
  }
  for (int row = 0; row < 16; ++row) {
    for (int column = 0; column < 8; ++column) {
      float sum = 0;
      for (int d = 0; d < 8 * packed; ++d) sum += left[row][d] * right[d][column];
      products[row][column] = sum;
    }
  }
}

}  // namespace

extern "C" __attribute__((visibility("default"))) int64_t emulator_products() { return issued; }

void multiply_accumulate(float (&sums)[4], const Operands& mine, int packed) {
  static_assert(sizeof(Operands) == sizeof(Offer));
  const Offer* offers = exchange(reinterpret_cast<const Offer&>(mine));
  if (lane() == 0) multiply(offers, packed), ++issued;
  for (int value = 0; value < 4; ++value) {
    const Element at = sum_element(lane(), value);
    sums[value] += products[at.row][at.column];
  }
}

}  // namespace emulator
