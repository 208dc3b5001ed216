// A stack that one CUDA thread runs on, and what the sanitizers must be told about it.
// Only the scheduler includes this, and it is compiled without instrumentation.
#pragma once

#include <sys/mman.h>

#include <cstdint>

#include "emulator.h"

#ifdef EMULATOR_ASAN
#include <sanitizer/common_interface_defs.h>
#endif
#ifdef EMULATOR_TSAN
#include <sanitizer/tsan_interface.h>
#endif

#ifdef __x86_64__
// Several times faster than swapcontext, which makes a system call.
extern "C" void emulator_switch(void** save, void* load);
asm(R"(
  .text
  .hidden emulator_switch
  .globl emulator_switch
emulator_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rcx
  jmp *%rcx
)");
#else
#include <ucontext.h>
#endif

namespace emulator {

// Whatever a fiber did before release(key) happens before what follows a later acquire(key).
inline void release([[maybe_unused]] void* key) {
#ifdef EMULATOR_TSAN
  __tsan_release(key);
#endif
}

inline void acquire([[maybe_unused]] void* key) {
#ifdef EMULATOR_TSAN
  __tsan_acquire(key);
#endif
}

class Fiber {
 public:
  // `entry` calls arrived() first, and never returns.
  void create(void (*entry)()) {
    size_ = 256 << 10;
    void* stack = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack == MAP_FAILED) fail("no memory for a thread's stack");
    stack_ = stack;
#ifdef __x86_64__
    // Six registers, the entry point, and a return address that is never used. The offset keeps
    // the tops of all stacks from sharing one cache set.
    static unsigned created = 0;
    void** top = reinterpret_cast<void**>(static_cast<char*>(stack) + size_ - created++ % 64 * 64);
    top[-2] = reinterpret_cast<void*>(entry);
    context_ = top - 8;
#else
    getcontext(&context_);
    context_.uc_stack = {stack, 0, size_};
    makecontext(&context_, entry, 0);
#endif
#ifdef EMULATOR_TSAN
    identity_ = __tsan_create_fiber(0);
#endif
  }

  bool created() const { return stack_ != nullptr; }

  // Makes this object stand for the calling thread.
  void adopt() {
#ifdef EMULATOR_TSAN
    identity_ = __tsan_get_current_fiber();
#endif
  }

  void switch_to(Fiber& next) {
#ifdef EMULATOR_ASAN
    __sanitizer_start_switch_fiber(&identity_, next.stack_, next.size_);
#endif
#ifdef EMULATOR_TSAN
    __tsan_switch_to_fiber(next.identity_, __tsan_switch_to_fiber_no_sync);
#endif
#ifdef __x86_64__
    emulator_switch(&context_, next.context_);
#else
    swapcontext(&context_, &next.context_);
#endif
    arrived(next);
  }

  void arrived([[maybe_unused]] Fiber& from) {
#ifdef EMULATOR_ASAN
    __sanitizer_finish_switch_fiber(identity_, &from.stack_, &from.size_);
#endif
  }

 private:
#ifdef __x86_64__
  void* context_ = nullptr;
#else
  ucontext_t context_;
#endif
  const void* stack_ = nullptr;
  size_t size_ = 0;
  void* identity_ = nullptr;
};

}  // namespace emulator
