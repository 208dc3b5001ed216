// Threads for the CPU kernels. OpenMP shares torch's pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

#include "common/array.h"
#include "common/interrupt.h"

// Promises that the iterations of the next loop are independent, which lets it vectorise.
#ifdef __clang__
#define GK_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define GK_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace gridkit {

// Below this many elementary steps, waking threads costs more than it saves.
constexpr int64_t kParallelWork = 1 << 14;
// This many take well under a second, even if each misses the cache.
constexpr int64_t kUninterruptedWork = 1 << 22;

inline int threads_for(const Context& context, int64_t work) {
  return work < kParallelWork ? 1 : context.threads;
}

// The tasks of one call, as several threads share them out.
class Team {
 public:
  explicit Team(int64_t tasks) : tasks_(tasks) {}

  // Every thread calls this. The first exception stops them all.
  template <class Body>
  void work(const Body& body) noexcept {
    const Watching watching({this_watch.run_signal_handlers, this_watch.next_run_ms, &failed_});
    try {
      for (int64_t task = started_++; task < tasks_; task = started_++) {
        stop_if_interrupted();
        body(task);
        ++finished_;
      }
      if (this_watch.run_signal_handlers != nullptr) wait_for_the_others();
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  // At OpenMP's barrier, the one thread that can notice a signal would sleep through it. Like that
  // barrier, this spins at first, because most waits are shorter than the shortest sleep.
  void wait_for_the_others() const {
    using namespace std::chrono;
    const auto spin_until = steady_clock::now() + milliseconds(1);
    while (finished_ < tasks_) {
      stop_if_interrupted();
      if (steady_clock::now() > spin_until) std::this_thread::sleep_for(microseconds(50));
    }
  }

  const int64_t tasks_;
  std::atomic<int64_t> started_{0}, finished_{0};
  std::atomic<bool> failed_{false};
  std::exception_ptr failure_;
};

// Calls body(task) for each task. Results must not depend on which thread runs which task. A body
// that can run for long calls stop_if_interrupted.
template <class Body>
void parallel_tasks(int threads, int64_t tasks, const Body& body) {
  // One thread stays out of OpenMP, whose pool does not survive a DataLoader's fork.
  if (threads <= 1 || tasks <= 1) {
    for (int64_t task = 0; task < tasks; ++task) {
      stop_if_interrupted();
      body(task);
    }
    return;
  }
  stop_if_interrupted();
  Team team(tasks);
#pragma omp parallel num_threads(threads)
  team.work(body);
  team.rethrow();
}

// Calls body(begin, end) on pieces of [0, count), where one item costs `cost` elementary steps.
template <class Body>
void parallel_ranges(const Context& context, int64_t count, int64_t cost, const Body& body) {
  const int threads = threads_for(context, count * cost);
  const int64_t share = ceil_div(count, threads == 1 ? 1 : 4 * threads);
  const int64_t longest = kUninterruptedWork / larger<int64_t>(1, cost);
  const int64_t piece = larger<int64_t>(1, smaller(share, longest));
  parallel_tasks(threads, ceil_div(count, piece),
                 [&](int64_t task) { body(task * piece, smaller(count, (task + 1) * piece)); });
}

// std::fill_n for an array that may be gigabytes long, whose first writing takes seconds.
template <class T>
void fill_long(T* values, int64_t count, T value) {
  for (int64_t begin = 0; begin < count; begin += kUninterruptedWork) {
    stop_if_interrupted();
    std::fill_n(values + begin, smaller(kUninterruptedWork, count - begin), value);
  }
}

template <class Step>
void for_each(const Context& context, int64_t count, int64_t cost, const Step& step) {
  parallel_ranges(context, count, cost, [&](int64_t begin, int64_t end) {
    const Step local = step;
    for (int64_t item = begin; item < end; ++item) local(item);
  });
}

template <class Step>
void for_each(const Context& context, int64_t count, const Step& step) {
  for_each(context, count, 16, step);
}

}  // namespace gridkit
