// Threads for the CPU kernels. OpenMP shares torch's pool.
#pragma once

#include <exception>

#include "common/array.h"

// Promises that the iterations of the next loop are independent, which lets it vectorise.
#ifdef __clang__
#define GK_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define GK_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace gridkit {

// Below this many elementary steps, waking threads costs more than it saves.
constexpr int64_t kParallelWork = 1 << 14;

inline int threads_for(const Context& context, int64_t work) {
  return work < kParallelWork ? 1 : context.threads;
}

// Calls body(task) for each task. Results must not depend on which thread runs which task.
template <class Body>
void parallel_tasks(int threads, int64_t tasks, const Body& body) {
  // One thread stays out of OpenMP, whose pool does not survive a DataLoader's fork.
  if (threads <= 1 || tasks <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task);
    return;
  }
  std::exception_ptr failure;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t task = 0; task < tasks; ++task) {
    try {
      body(task);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

// Calls body(begin, end) on pieces of [0, count), where one item costs `cost` elementary steps.
template <class Body>
void parallel_ranges(const Context& context, int64_t count, int64_t cost, const Body& body) {
  const int threads = threads_for(context, count * cost);
  const int64_t piece = larger<int64_t>(1, ceil_div(count, threads == 1 ? 1 : 4 * threads));
  parallel_tasks(threads, ceil_div(count, piece),
                 [&](int64_t task) { body(task * piece, smaller(count, (task + 1) * piece)); });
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
