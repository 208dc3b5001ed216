// Products of small bfloat16 matrices with Intel's AMX. It has eight registers, each a matrix of
// 16 by 16 lanes. A lane holds a float, or a pair of bfloat16 values.
//
// The instructions are written as bytes, as an assembler from before 2021 would fail the whole
// build on their names. Each takes its address in rax, and its row stride in rdx, in lanes.
#pragma once

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/simd.h"

namespace gridkit::amx {

constexpr int kSide = 16;

// Linux kills a process that uses the registers without having asked for them.
inline bool usable() {
  static const bool granted = [] {
    constexpr unsigned kBFloat16 = 1 << 22, kRegisters = 1 << 24;
    constexpr long kRequestPermission = 0x1023, kRegisterData = 18;
    unsigned a, b, c, features;
    return __get_cpuid_count(7, 0, &a, &b, &c, &features) && (features & kBFloat16) &&
           (features & kRegisters) &&
           syscall(SYS_arch_prctl, kRequestPermission, kRegisterData) == 0;
  }();
  return granted;
}

// Gives this thread's registers their shape. Torch shapes them too, so none of its code may run
// while this lives, and that rules out stop_if_interrupted.
class Registers {
 public:
  Registers() {
    asm volatile(".byte 0xc4, 0xe2, 0x78, 0x49, 0x00" ::"a"(&kShapes), "m"(kShapes));  // ldtilecfg
  }
  ~Registers() {
    asm volatile(".byte 0xc4, 0xe2, 0x78, 0x49, 0xc0");  // tilerelease
  }
  Registers(const Registers&) = delete;

  // out = left @ right, where left is 16 by `steps` pairs, and right `steps` by V * 16 pairs.
  // `steps` is a multiple of 16, strides are in lanes, and out's rows have no gaps.
  template <int V>
  GK_SHARED_FN void multiply(const float* left, int64_t left_stride, const float* right,
                             int64_t right_stride, int64_t steps, float* out) const {
    // The sums are in registers 0 to 3. Right factors alternate between 5 and 6, so that one can
    // load while the other is multiplied.
    constexpr int kLeft = 4, kRight = 5;
    each<V>([](auto v) { zero<v.value>(); });
    for (int64_t step = 0; step < steps; step += kSide) {
      load<kLeft>(left + step, left_stride);
      each<V>([&](auto v) {
        load<kRight + v.value % 2>(right + step * right_stride + v * kSide, right_stride);
        add_product<v.value, kLeft, kRight + v.value % 2>();
      });
    }
    each<V>([&](auto v) { store<v.value>(out + v * kSide, V * kSide); });
  }

 private:
  struct alignas(64) Shapes {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Shapes kShapes{
      1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

  // A register's number is part of the instruction, so a loop over them is unrolled here.
  template <int kCount, class Body>
  static GK_SHARED_FN void each(const Body& body) {
    if constexpr (kCount > 1) each<kCount - 1>(body);
    body(std::integral_constant<int, kCount - 1>{});
  }

  template <int kTo>
  static GK_SHARED_FN void zero() {
    asm volatile(".byte 0xc4, 0xe2, 0x7b, 0x49, %c0" ::"i"(0xc0 | kTo << 3));  // tilezero
  }

  template <int kTo>
  static GK_SHARED_FN void load(const float* from, int64_t stride) {
    asm volatile(".byte 0xc4, 0xe2, 0x7b, 0x4b, %c0, 0x90"  // tileloadd
                 :
                 : "i"(4 | kTo << 3), "a"(from), "d"(stride)
                 : "memory");
  }

  template <int kFrom>
  static GK_SHARED_FN void store(float* to, int64_t stride) {
    asm volatile(".byte 0xc4, 0xe2, 0x7a, 0x4b, %c0, 0x90"  // tilestored
                 :
                 : "i"(4 | kFrom << 3), "a"(to), "d"(stride)
                 : "memory");
  }

  template <int kSum, int kLeft, int kRight>
  static GK_SHARED_FN void add_product() {
    asm volatile(".byte 0xc4, 0xe2, %c0, 0x5c, %c1"  // tdpbf16ps
                 :
                 : "i"((15 - kRight) << 3 | 2), "i"(0xc0 | kSum << 3 | kLeft));
  }
};

}  // namespace gridkit::amx
