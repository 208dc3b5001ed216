#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

#include "common/parallel.h"

namespace gridkit {
namespace {

// The tasks of one call, as several threads share them out.
class Team {
 public:
  explicit Team(int64_t tasks) : tasks_(tasks) {}

  // Every thread calls this. The first exception stops them all.
  void work(RunTask run, const void* body) noexcept {
    const Watching watching({this_watch.run_signal_handlers, this_watch.next_run_ms, &failed_});
    try {
      for (int64_t task = started_++; task < tasks_; task = started_++) {
        stop_if_interrupted();
        run(body, task);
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

}  // namespace

void run_tasks(int threads, int64_t tasks, RunTask run, const void* body) {
  // One thread stays out of OpenMP, whose pool does not survive a DataLoader's fork.
  if (threads <= 1 || tasks <= 1) {
    for (int64_t task = 0; task < tasks; ++task) {
      stop_if_interrupted();
      run(body, task);
    }
    return;
  }
  stop_if_interrupted();
  Team team(tasks);
#pragma omp parallel num_threads(threads)
  team.work(run, body);
  team.rethrow();
}

}  // namespace gridkit
