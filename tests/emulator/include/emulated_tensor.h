// The twins of the asynchronous copies and tensor-core instructions in csrc/common/tensor_cores.h.
#pragma once

#include <algorithm>

#include "emulated_device.h"
#include "fragments.h"

namespace gridkit {

inline unsigned kept(unsigned value) { return value; }

template <class T>
const T* kept(const T* global_address) {
  return global_address;
}

class ChunkCopy {
 public:
  // The destination holds NaN from here until the copy has arrived.
  void start(void* to, const void* from, bool exists) {
    if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 16 != 0) {
      emulator::fail("a copy of a chunk is misaligned");
    }
    memset(to, 0xff, 16);
    if (compiled_architecture() < 80) {
      exists ? memcpy(bytes_, from, 16) : memset(bytes_, 0, 16);
      return;
    }
    emulator::Copies& copies = emulator::copies();
    if (copies.issued - copies.done == copies.kCapacity)
      emulator::fail("too many copies in flight");
    emulator::copy_starts(to);
    copies.queue[copies.issued++ % copies.kCapacity] = {to, exists ? from : nullptr, copies.groups};
  }

  void finish(void* to) const {
    if (compiled_architecture() < 80) memcpy(to, bytes_, 16);
  }

 private:
  char bytes_[16] = {};
};

inline void commit_copies() { ++emulator::copies().groups; }

template <int InFlight>
void wait_for_copies() {
  emulator::Copies& copies = emulator::copies();
  for (; copies.done != copies.issued; ++copies.done) {
    const auto& copy = copies.queue[copies.done % copies.kCapacity];
    if (copy.group + InFlight >= copies.groups) return;
    copy.from ? memcpy(copy.to, copy.from, 16) : memset(copy.to, 0, 16);
    emulator::copy_arrives(copy.to);
  }
}

inline Fragment load_elements(const void* row, bool transposed) {
  if (reinterpret_cast<uintptr_t>(row) % 16 != 0) emulator::fail("a matrix row is misaligned");
  const Lanes<const void*> rows(row);
  const int lane = emulator::lane();
  Fragment words{};
  for (int value = 0; value < 8; ++value) {
    const emulator::Element at = emulator::loaded_element(lane, value, transposed);
    const uint32_t bits = static_cast<const uint16_t*>(rows[at.row])[at.column];
    words.at[value / 2] |= bits << value % 2 * 16;
  }
  return words;
}

inline Fragment load_matrices(const void* row) { return load_elements(row, false); }
inline Fragment load_matrices_transposed(const void* row) { return load_elements(row, true); }

inline uint32_t round_to_tf32(float value) {
  return std::isfinite(value) ? (bit_cast<uint32_t>(value) + 0x1000) & ~0x1fffu
                              : bit_cast<uint32_t>(value);
}

template <class T>
void multiply_accumulate(T, float (&sums)[4], const Fragment& left, uint32_t right0,
                         uint32_t right1) {
  if (compiled_architecture() < (std::is_same_v<T, Half> ? 75 : 80)) {
    emulator::fail("this GPU has no tensor cores for the type");
  }
  constexpr int kPacked = 4 / sizeof(T);
  const uint32_t words[] = {left.at[0], left.at[1], left.at[2], left.at[3], right0, right1};
  emulator::Operands operands;
  for (int value = 0; value < 6 * kPacked; ++value) {
    const uint32_t word = words[value / kPacked];
    if constexpr (kPacked == 1) {
      operands.values[value] = bit_cast<float>(word & ~0x1fffu);
    } else {
      operands.values[value] = widen(T{uint16_t(word >> value % 2 * 16)});
    }
  }
  emulator::multiply_accumulate(sums, operands, kPacked);
}

}  // namespace gridkit
