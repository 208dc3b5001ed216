// Lets Ctrl-C stop a CPU kernel: see "Interrupts" in docs/kernels.md.
#pragma once

#include <time.h>

#include <atomic>
#include <cstdint>

namespace gridkit {

// Why the kernel on this thread may have to stop.
struct Watch {
  // Set on the thread that Python called from. It throws what a signal handler raises.
  void (*run_signal_handlers)() = nullptr;
  int64_t next_run_ms = 0;  // 0 until the first check.
  // Set among several threads. It turns true when one of them has thrown.
  const std::atomic<bool>* team_failed = nullptr;
};

inline thread_local Watch this_watch;

// Puts a watch in force while it lives. Watches nest, as a signal handler may call a kernel.
class Watching {
 public:
  explicit Watching(Watch watch) : outer_(this_watch) { this_watch = watch; }
  Watching(const Watching&) = delete;
  ~Watching() { this_watch = outer_; }

 private:
  Watch outer_;
};

// Ends a task whose result is no longer wanted. It never leaves parallel_tasks.
struct Abandoned {};

inline int64_t coarse_milliseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return int64_t(now.tv_sec) * 1000 + now.tv_nsec / 1000000;
}

// Throws if the kernel must stop. Nearly every call takes a few nanoseconds. It is not inlined, so
// that it takes no registers from the loop around it.
__attribute__((noinline)) inline void stop_if_interrupted() {
  // The handlers need the GIL, for which a busy Python thread makes this one wait 5 ms.
  constexpr int64_t kIntervalMs = 200;
  Watch& watch = this_watch;
  if (watch.team_failed != nullptr && *watch.team_failed) throw Abandoned{};
  if (watch.run_signal_handlers == nullptr || coarse_milliseconds() < watch.next_run_ms) return;
  if (watch.next_run_ms != 0) watch.run_signal_handlers();
  watch.next_run_ms = coarse_milliseconds() + kIntervalMs;
}

// The same for a loop of short steps, which passes its counter.
inline void stop_if_interrupted(int64_t step) {
  constexpr int64_t kEvery = 1 << 12;
  if (__builtin_expect((step + 1) % kEvery == 0, false)) stop_if_interrupted();
}

}  // namespace gridkit
