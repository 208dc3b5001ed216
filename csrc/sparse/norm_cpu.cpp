// Batch normalisation on the CPU. A task takes whole rows, so that memory is read in its order.
#include "sparse/norm_cpu.h"

#include "common/pages.h"
#include "sparse/kernels.h"

namespace gridkit {
namespace {

// For each channel, sums both halves of term(element, channel) over the rows of a run.
template <class A, class Term>
GK_SHARED_FN void sum_rows(const RunSums<A>& sums, int64_t run, const Term& term, A* firsts,
                           A* seconds) {
  const int64_t channels = sums.channels, end = run * kRun + sums.rows_in(run);
  for (int64_t c = 0; c < channels; ++c) firsts[c] = seconds[c] = 0;
  // Four rows at a time, or storing the sums would cost more than reading the rows.
  int64_t row = run * kRun;
  for (; row + 4 <= end; row += 4) {
    const int64_t at = row * channels;
    GK_INDEPENDENT
    for (int64_t c = 0; c < channels; ++c) {
      const Two<A> sum = (term(at + c, c) + term(at + channels + c, c)) +
                         (term(at + 2 * channels + c, c) + term(at + 3 * channels + c, c));
      firsts[c] += sum.first, seconds[c] += sum.second;
    }
  }
  for (; row < end; ++row) {
    GK_INDEPENDENT
    for (int64_t c = 0; c < channels; ++c) {
      const Two<A> one = term(row * channels + c, c);
      firsts[c] += one.first, seconds[c] += one.second;
    }
  }
}

template <class T, class A = Wide<T>>
void sum_moments(const T* features, const RunSums<A> of, int64_t run) {
  A *centres = of.of(run, 0), *sums = of.of(run, 1), *squares = of.of(run, 2);
  const auto distance = [=](int64_t at, int64_t c) __attribute__((always_inline)) {
    const A from_centre = widen(features[at]) - centres[c];
    return Two<A>{from_centre, from_centre * from_centre};
  };
  const T* first_row = features + run * kRun * of.channels;
  for (int64_t c = 0; c < of.channels; ++c) centres[c] = widen(first_row[c]);
  // The first row may be an outlier, so the centre moves to the mean that it gave.
  for (int pass = 0;; ++pass) {
    sum_rows(of, run, distance, sums, squares);
    if (pass == 1) return;
    for (int64_t c = 0; c < of.channels; ++c) centres[c] += sums[c] / A(of.rows_in(run));
  }
}

template <class T, bool Adds, class A = Wide<T>>
class Backward {
 public:
  Backward(const NormGradients<T>& job, const RowTail<T>& tail)
      : job_(job), affines_(tail.from(0)) {}

  void sum(int64_t run) const {
    const Backward self = *this;
    const auto term = [self](int64_t at, int64_t c) __attribute__((always_inline)) {
      const A own = self.gradient(at, c);
      return Two<A>{own, own * (widen(self.job_.features[at]) - self.affines_.means[c])};
    };
    sum_rows(job_.sums, run, term, job_.sums.of(run, 0), job_.sums.of(run, 1));
  }

  void write(int64_t begin, int64_t end) const {
    const Backward self = *this;
    const NormGradients<T>& job = self.job_;
    for (int64_t row = begin; row < end; ++row) {
      GK_INDEPENDENT
      for (int64_t c = 0; c < job.sums.channels; ++c) {
        const int64_t at = row * job.sums.channels + c;
        const A own = self.gradient(at, c);
        if (Adds) job.grad_residual[at] = narrow<T>(own);
        job.grad_features[at] = narrow<T>(job.of_a_feature(
            own, widen(job.features[at]), self.affines_[c], job.levels[c], job.slopes[c]));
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
  Affines<A> affines_;
};

}  // namespace

void batch_norm(const Context& context, In features, Out mean, Out variance, In gain, In shift,
                double eps, In residual, bool relu, bool from_batch, Out batches, double momentum,
                Out statistics, Out out) {
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    const TailArguments given{{}, {}, gain, shift, eps, residual, relu};
    const Tail<T> tail(given.with(statistics), features);
    Statistics<T> job(features, kRun, from_batch, mean, variance, batches, momentum, statistics);
    const T* values = features.data<T>();
    const int64_t channels = job.sums.channels, runs = job.sums.runs();
    if (channels == 0) return;
    Workspace workspace;
    workspace.reserve(job.sums.partials, job.sums.size());
    workspace.allocate(context);
    for_each(context, runs, kRun * channels,
             [=](int64_t run) { sum_moments(values, job.sums, run); });
    if (from_batch) job.count_batch();
    for_each(context, channels, 1 + 3 * runs,
             [=](int64_t c) { from_batch ? job.merge(c, InOrder{}) : job.copy_running(c); });
    const RowTail<T> rows(tail, channels);
    T* result = fresh<T>(out);
    for_each(context, features.shape[0], channels,
             [&](int64_t row) { rows.apply(values, row * channels, 0, channels, result); });
  });
}

void batch_norm_backward(const Context& context, In grad_out, In features, In statistics, In gain,
                         In shift, double eps, In residual, bool relu, bool from_batch,
                         Out grad_features, Out grad_residual, Out grad_gain, Out grad_shift) {
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    const TailArguments given{{}, {}, gain, shift, eps, residual, relu};
    NormGradients<T> job(grad_out, features, given.with(statistics), kRun, from_batch,
                         grad_features, grad_residual, grad_gain, grad_shift);
    const int64_t channels = job.sums.channels, runs = job.sums.runs();
    if (channels == 0) return;
    job.allocate(context);
    fresh<T>(grad_features), fresh<T>(grad_residual);
    const RowTail<T> tail(job.tail, channels);
    with_constant(residual.given(), [&](auto adds) {
      const Backward<T, adds> pass(job, tail);
      for_each(context, runs, kRun * channels, [&](int64_t run) { pass.sum(run); });
      for_each(context, channels, 1 + 2 * runs, [&](int64_t c) { job.merge(c, InOrder{}); });
      parallel_ranges(context, job.sums.rows, channels,
                      [&](int64_t begin, int64_t end) { pass.write(begin, end); });
    });
  });
}

}  // namespace gridkit
