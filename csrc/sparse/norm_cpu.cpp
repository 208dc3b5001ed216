// Normalisation on the CPU. A task takes whole rows, so that memory is read in its order.
#include "sparse/norm_cpu.h"

#include "common/pages.h"
#include "sparse/kernels.h"
#include "sparse/norm.h"

namespace gridkit {
namespace {

// For each channel, sums both halves of term(element, channel) over the rows of a run.
template <class A, class Term>
GK_SHARED_FN void sum_run(const RunSums<A>& sums, Runs::Run run, const Term& term, A* firsts,
                          A* seconds) {
  const int64_t channels = sums.channels;
  const auto row = [&](int own) { return sums.runs.row(run.begin + own) * channels; };
  for (int64_t c = 0; c < channels; ++c) firsts[c] = seconds[c] = 0;
  // Four rows at a time, or storing the sums would cost more than reading the rows.
  int done = 0;
  for (; done + 4 <= run.rows; done += 4) {
    const int64_t at[] = {row(done), row(done + 1), row(done + 2), row(done + 3)};
    GK_INDEPENDENT
    for (int64_t c = 0; c < channels; ++c) {
      const Two<A> sum =
          (term(at[0] + c, c) + term(at[1] + c, c)) + (term(at[2] + c, c) + term(at[3] + c, c));
      firsts[c] += sum.first, seconds[c] += sum.second;
    }
  }
  for (; done < run.rows; ++done) {
    const int64_t at = row(done);
    GK_INDEPENDENT
    for (int64_t c = 0; c < channels; ++c) {
      const Two<A> one = term(at + c, c);
      firsts[c] += one.first, seconds[c] += one.second;
    }
  }
}

template <class T, class A = Wide<T>>
void sum_moments(const T* features, const RunSums<A> of, int64_t number) {
  const Runs::Run run = of.runs[number];
  if (run.rows == 0) return;
  A *centres = of.of(number, 0), *sums = of.of(number, 1), *squares = of.of(number, 2);
  const auto distance = [=](int64_t at, int64_t c) __attribute__((always_inline)) {
    const A from_centre = widen(features[at]) - centres[c];
    return Two<A>{from_centre, from_centre * from_centre};
  };
  const T* first_row = features + of.runs.row(run.begin) * of.channels;
  for (int64_t c = 0; c < of.channels; ++c) centres[c] = widen(first_row[c]);
  // The first row may be an outlier, so the centre moves to the mean that it gave.
  for (int pass = 0;; ++pass) {
    sum_run(of, run, distance, sums, squares);
    if (pass == 1) return;
    for (int64_t c = 0; c < of.channels; ++c) centres[c] += sums[c] / A(run.rows);
  }
}

template <class Job>
void merge(const Context& context, const Job& job) {
  const auto& sums = job.sums;
  for_each(context, sums.items(), 1 + 3 * sums.runs.count() / sums.runs.clouds,
           [&](int64_t item) { job.merge(item, InOrder{}); });
  if (!sums.finishes_apart()) return;
  for_each(context, sums.items(), sums.group, [&](int64_t item) { job.finish(item); });
}

// The gradients of one run.
template <class T, bool Adds, class A = Wide<T>>
class Backward {
 public:
  Backward(const NormGradients<T>& job, const RowTail<T>& tail, int64_t number)
      : job_(job),
        number_(number),
        run_(job.sums.runs[number]),
        affines_(tail.from(run_.cloud * job.sums.channels)) {}

  void sum() const {
    const Backward self = *this;
    const auto term = [self](int64_t at, int64_t c) __attribute__((always_inline)) {
      const A own = self.gradient(at, c);
      return Two<A>{own, own * (widen(self.job_.features[at]) - self.affines_.means[c])};
    };
    sum_run(job_.sums, run_, term, job_.sums.of(number_, 0), job_.sums.of(number_, 1));
  }

  void write() const {
    const Backward self = *this;
    const NormGradients<T>& job = self.job_;
    const int64_t channels = job.sums.channels, first = run_.cloud * channels;
    const A *levels = job.levels + first, *slopes = job.slopes + first;
    for (int done = 0; done < run_.rows; ++done) {
      const int64_t row = job.sums.runs.row(run_.begin + done);
      GK_INDEPENDENT
      for (int64_t c = 0; c < channels; ++c) {
        const int64_t at = row * channels + c;
        const A own = self.gradient(at, c);
        if (Adds) job.grad_residual[at] = narrow<T>(own);
        job.grad_features[at] = narrow<T>(
            job.of_a_feature(own, widen(job.features[at]), self.affines_[c], levels[c], slopes[c]));
      }
    }
  }

 private:
  // Before the ReLU.
  GK_SHARED_FN A gradient(int64_t at, int64_t c) const {
    const A residual = Adds ? widen(job_.tail.residual[at]) : 0;
    const A input = job_.tail.before_relu(widen(job_.features[at]), affines_[c], Adds, residual);
    return job_.tail.gated(widen(job_.grad_out[at]), input);
  }

  NormGradients<T> job_;
  int64_t number_;
  Runs::Run run_;
  Affines<A> affines_;
};

}  // namespace

void batch_norm(const Context& context, In features, In entries, In starts, int64_t group, Out mean,
                Out variance, In gain, In shift, double eps, In residual, bool relu,
                bool from_batch, Out batches, double momentum, Out statistics, Out out) {
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    const TailArguments given{{}, {}, gain, shift, eps, residual, relu};
    const Runs runs(features, entries, starts, kRun);
    Statistics<T> job(features, runs, group, from_batch, mean, variance, batches, momentum,
                      statistics);
    const int64_t channels = job.sums.channels;
    const Tail<T> tail(given.with<Wide<T>>(statistics, runs.clouds, channels), features);
    const T* values = features.data<T>();
    if (channels == 0) return;
    if (from_batch) {
      Workspace workspace;
      job.sums.reserve(workspace);
      workspace.allocate(context);
      for_each(context, runs.count(), kRun * channels,
               [=](int64_t run) { sum_moments(values, job.sums, run); });
      job.count_batch();
      merge(context, job);
    } else {
      for (int64_t c = 0; c < channels; ++c) job.copy_running(c);
    }
    const RowTail<T> rows(tail, channels, runs.clouds);
    T* result = fresh<T>(out);
    for_each(context, runs.count(), kRun * channels, [&](int64_t number) {
      const Runs::Run run = runs[number];
      for (int64_t at = run.begin; at < run.begin + run.rows; ++at) {
        rows.apply(values, runs.row(at) * channels, run.cloud * channels, channels, result);
      }
    });
  });
}

void batch_norm_backward(const Context& context, In grad_out, In features, In entries, In starts,
                         int64_t group, In statistics, In gain, In shift, double eps, In residual,
                         bool relu, bool from_batch, Out grad_features, Out grad_residual,
                         Out grad_gain, Out grad_shift) {
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    const TailArguments given{{}, {}, gain, shift, eps, residual, relu};
    const Runs runs(features, entries, starts, kRun);
    NormGradients<T> job(grad_out, features, statistics, given, runs, group, from_batch,
                         grad_features, grad_residual, grad_gain, grad_shift);
    const int64_t channels = job.sums.channels, cost = kRun * channels;
    if (channels == 0) return;
    job.allocate(context);
    fresh<T>(grad_features), fresh<T>(grad_residual);
    const RowTail<T> tail(job.tail, channels, runs.clouds);
    with_constant(residual.given(), [&](auto adds) {
      using Pass = Backward<T, adds>;
      for_each(context, runs.count(), cost, [&](int64_t run) { Pass(job, tail, run).sum(); });
      merge(context, job);
      for_each(context, runs.count(), cost, [&](int64_t run) { Pass(job, tail, run).write(); });
    });
  });
}

}  // namespace gridkit
