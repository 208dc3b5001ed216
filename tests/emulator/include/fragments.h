// Which element of a matrix each lane holds in the tensor-core instructions. A test compares these
// with CuTe's layouts, as a mistake that the kernels share with the emulator would pass otherwise.
#pragma once

namespace emulator {

struct Element {
  int row, column;
};

// `value` counts a lane's elements through its registers, of which each holds `packed`.

// The left operand of mma, 16 rows by the depth.
constexpr Element left_element(int lane, int value, int packed) {
  const int word = value / packed;
  return {lane / 4 + word % 2 * 8, (word / 2 * 4 + lane % 4) * packed + value % packed};
}

// The right operand, the depth by 8 columns.
constexpr Element right_element(int lane, int value, int packed) {
  return {(value / packed * 4 + lane % 4) * packed + value % packed, lane / 4};
}

constexpr Element sum_element(int lane, int value) {
  return {lane / 4 + value / 2 * 8, lane % 4 * 2 + value % 2};
}

// For ldmatrix.x4, `row` is the lane whose address is read, and `column` counts 16-bit elements.
constexpr Element loaded_element(int lane, int value, bool transposed) {
  const int along = lane % 4 * 2 + value % 2, across = lane / 4;
  return {value / 2 * 8 + (transposed ? along : across), transposed ? across : along};
}

}  // namespace emulator
