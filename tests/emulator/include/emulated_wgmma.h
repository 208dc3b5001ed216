// The twins of csrc/common/wgmma.h. warpgroups.cpp has their arithmetic and their checks.
#pragma once

#include "emulated_device.h"

namespace gridkit {

inline uint32_t shared_address(const void* pointer) { return emulator::shared_address(pointer); }

template <class T>
T* panel_memory() {
  return shared_memory<T>();
}

inline void show_copies_to_products() { emulator::show_copies(); }
inline void begin_products() { emulator::begin_products(); }
inline void commit_products() { emulator::commit_products(); }
inline void wait_for_products() { emulator::wait_for_products(0); }

template <int Count>
void pin(float (&)[Count]) {}

template <class T, int Width, bool LeftTransposed, bool RightTransposed>
void start_product(float* sums, uint64_t left, uint64_t right) {
  const bool is_half = std::is_same_v<T, Half>;
  emulator::start_product({sums, Width, is_half, {left, LeftTransposed}, {right, RightTransposed}});
}

}  // namespace gridkit
