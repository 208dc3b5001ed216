// Threads for the CPU kernels. OpenMP shares torch's pool.
#pragma once

#include <algorithm>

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

// Calls run(body, task) for each task. Behind a pointer, each body is compiled only once, and not
// into both the loop of one thread and that of several.
using RunTask = void (*)(const void* body, int64_t task);
void run_tasks(int threads, int64_t tasks, RunTask run, const void* body);

// Calls body(task) for each task. Results must not depend on which thread runs which task. A body
// that can run for long calls stop_if_interrupted.
template <class Body>
void parallel_tasks(int threads, int64_t tasks, const Body& body) {
  const RunTask run = [](const void* of, int64_t task) { (*static_cast<const Body*>(of))(task); };
  run_tasks(threads, tasks, run, &body);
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
