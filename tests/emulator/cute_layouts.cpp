// Compares the emulator's fragment layouts with those that CuTe declares for the same instructions.
#include <cstdio>
#include <cute/tensor.hpp>

#include "fragments.h"

namespace {

int compared = 0, wrong = 0;

void expect(int ours, int theirs) { ++compared, wrong += ours != theirs; }

// CuTe's layouts take (lane, value) to an index with the first axis fastest: (m, k), (n, k), (m,
// n).
template <class Instruction>
void compare_mma(int packed) {
  using Traits = cute::MMA_Traits<Instruction>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 4 * packed; ++value) {
      const emulator::Element at = emulator::left_element(lane, value, packed);
      expect(at.row + 16 * at.column, typename Traits::ALayout{}(lane, value));
    }
    for (int value = 0; value < 2 * packed; ++value) {
      const emulator::Element at = emulator::right_element(lane, value, packed);
      expect(at.column + 8 * at.row, typename Traits::BLayout{}(lane, value));
    }
    for (int value = 0; value < 4; ++value) {
      const emulator::Element at = emulator::sum_element(lane, value);
      expect(at.row + 16 * at.column, typename Traits::CLayout{}(lane, value));
    }
  }
}

// On 7.5, the first and then the second half of each operand's registers go to an instruction of
// half the depth.
void compare_halves() {
  using Traits = cute::MMA_Traits<cute::SM75_16x8x8_F32F16F16F32_TN>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const emulator::Element at = emulator::left_element(lane, value, 2);
      expect(at.row + 16 * (at.column - value / 4 * 8), Traits::ALayout{}(lane, value % 4));
    }
    for (int value = 0; value < 4; ++value) {
      const emulator::Element at = emulator::right_element(lane, value, 2);
      expect(at.column + 8 * (at.row - value / 2 * 8), Traits::BLayout{}(lane, value % 2));
      const emulator::Element sum = emulator::sum_element(lane, value);
      expect(sum.row + 16 * sum.column, Traits::CLayout{}(lane, value));
    }
  }
}

// Both sides take (lane, bit) to the same numbering of the bits that are moved.
template <class Instruction>
void compare_load(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const emulator::Element at = emulator::loaded_element(lane, value, transposed);
      expect(typename Traits::SrcLayout{}(at.row, 16 * at.column),
             typename Traits::DstLayout{}(lane, 16 * value));
    }
  }
}

}  // namespace

int main() {
  compare_mma<cute::SM80_16x8x16_F32F16F16F32_TN>(2);
  compare_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>(2);
  compare_mma<cute::SM80_16x8x8_F32TF32TF32F32_TN>(1);
  compare_halves();
  compare_load<cute::SM75_U32x4_LDSM_N>(false);
  compare_load<cute::SM75_U16x8_LDSM_T>(true);
  printf("%d of %d wrong\n", wrong, compared);
  compare_load<cute::SM75_U16x8_LDSM_T>(false);
  printf("a mix-up is %s\n", wrong > 0 ? "seen" : "missed");
}
