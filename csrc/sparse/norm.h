// Normalisation of rows [N, C] by their batch or their cloud: what both devices compute alike. See
// "Normalisation" in docs/kernels.md.
#pragma once

#include "common/workspace.h"
#include "sparse/runs.h"
#include "sparse/tail.h"

namespace gridkit {

// On the CPU, each run of so many rows is summed apart, and the runs are added in float64. So no
// sum depends on the threads, and none grows long in float32.
constexpr int64_t kRun = 256;

template <class A>
struct Two {
  A first, second;

  GK_SHARED_FN Two operator+(Two other) const {
    return {first + other.first, second + other.second};
  }
};

// Each run leaves its sums in partials [runs, each, C]. They are merged into totals [clouds * C],
// and a channel's result comes from those of its group of `group` channels.
template <class A>
struct RunSums {
  Runs runs;
  int64_t channels, group;
  int each;
  A* partials = nullptr;
  Two<double>* totals = nullptr;

  RunSums(const Runs& runs, In features, int64_t group, int each)
      : runs(runs), channels(features.shape[1]), group(group), each(each) {
    require(features.rank == 2 && group > 0 && channels % group == 0,
            "features [N, C] in whole groups");
  }

  void reserve(Workspace& workspace) {
    workspace.reserve(partials, runs.count() * each * channels);
    workspace.reserve(totals, items());
  }

  GK_SHARED_FN int64_t items() const { return runs.clouds * channels; }
  GK_SHARED_FN A* of(int64_t run, int which) const {
    return partials + (run * each + which) * channels;
  }

  // Whether an item needs others' totals. If not, whoever merges it finishes it too.
  GK_SHARED_FN bool finishes_apart() const { return runs.clouds > 1 || group > 1; }
};

// The sum of term(run) over all runs, by one thread. A GPU has a warp do the same.
struct InOrder {
  template <class Term>
  double sum(int64_t runs, const Term& term) const {
    double total = 0;
    for (int64_t run = 0; run < runs; ++run) total += term(run);
    return total;
  }

  bool leads() const { return true; }
};

// A run's three sums are a centre near its mean, the sum of its rows' distances from that, and the
// sum of their squares. The squares of the values themselves would cancel if the mean is large.
template <class T, class A = Wide<T>>
struct Statistics {
  RunSums<A> sums;
  PerChannel<T> running_mean, running_variance;
  int64_t* batches;
  double momentum;
  A* statistics;

  Statistics(In features, const Runs& runs, int64_t group, bool from_batch, Out mean, Out variance,
             Out batches, double momentum, Out statistics)
      : sums(runs, features, group, 3),
        running_mean(mean, sums.channels),
        running_variance(variance, sums.channels),
        batches(batches.data<int64_t>()),
        momentum(momentum),
        statistics(statistics.data<A>()) {
    require(mean.given() == variance.given(), "a mean and a variance, or neither");
    require(from_batch ? runs.rows > 1 || !mean.given() : mean.given(),
            "two rows or more, or running statistics");
    require(!mean.given() || !sums.finishes_apart(), "no running statistics of clouds or groups");
    require(batches.given() ? batches.size() == 1 : momentum >= 0 || !mean.given() || !from_batch,
            "one count of batches");
  }

  GK_SHARED_FN void count_batch() const {
    if (batches != nullptr) ++*batches;
  }

  GK_SHARED_FN void copy_running(int64_t c) const {
    statistics[c] = running_mean.at(c, 0),
    statistics[sums.channels + c] = running_variance.at(c, 1);
  }

  // Into the mean and the variance of one channel in one cloud.
  template <class Team>
  GK_SHARED_FN void merge(int64_t item, const Team& team) const {
    const RunSums<A> of = sums;
    const Runs::Cloud cloud = of.runs.cloud(item / of.channels);
    const int64_t c = item % of.channels;
    const auto sum = [=](int64_t run, int which) {
      return double(of.of(cloud.first_run + run, which)[c]);
    };
    const double rows = double(larger<int64_t>(cloud.rows, 1));
    const double mean = team.sum(cloud.runs(), [=](int64_t run) {
      return double(cloud.rows_in(run)) * sum(run, 0) + sum(run, 1);
    }) / rows;
    const double spread = team.sum(cloud.runs(), [=](int64_t run) {
      const double shift = sum(run, 0) - mean;
      return sum(run, 2) + shift * (2 * sum(run, 1) + double(cloud.rows_in(run)) * shift);
    });
    if (!team.leads()) return;
    of.totals[item] = {mean, larger(spread, 0.0) / rows};
    if (!of.finishes_apart()) finish(item);
  }

  // The batch has been counted.
  GK_SHARED_FN void finish(int64_t item) const {
    const Two<double>* group = sums.totals + item / sums.group * sums.group;
    double mean = 0, variance = 0;
    for (int64_t c = 0; c < sums.group; ++c) mean += group[c].first;
    mean /= double(sums.group);
    for (int64_t c = 0; c < sums.group; ++c) {
      variance += group[c].second + (group[c].first - mean) * (group[c].first - mean);
    }
    variance /= double(sums.group);
    statistics[item] = A(mean), statistics[sums.items() + item] = A(variance);
    if (running_mean.address == nullptr) return;
    const double share = momentum < 0 ? 1.0 / double(*batches) : momentum;
    const double rows = double(sums.runs.rows), unbiased = variance * rows / (rows - 1);
    running_mean.set(item, A(running_mean.at(item, 0) * (1 - share) + mean * share));
    running_variance.set(item, A(running_variance.at(item, 1) * (1 - share) + unbiased * share));
  }
};

// With g the gradient before the ReLU, a run's two sums are those of g and of g * (x - mean).
template <class T, class A = Wide<T>>
struct NormGradients {
  Tail<T> tail;
  RunSums<A> sums;
  const T *grad_out, *features;
  bool from_batch;
  T *grad_features, *grad_residual;
  PerChannel<T> grad_gain, grad_shift;
  // [clouds * C] each: what reaches the features through their mean and their variance.
  A *levels = nullptr, *slopes = nullptr;

  NormGradients(In grad_out, In features, In statistics, const TailArguments& given,
                const Runs& runs, int64_t group, bool from_batch, Out grad_features,
                Out grad_residual, Out grad_gain, Out grad_shift)
      : tail(given.with<A>(statistics, runs.clouds, features.shape[1]), features),
        sums(runs, features, group, 2),
        grad_out(grad_out.data<T>()),
        features(features.data<T>()),
        from_batch(from_batch),
        grad_features(grad_features.data<T>()),
        grad_residual(grad_residual.data<T>()),
        grad_gain(grad_gain, sums.channels),
        grad_shift(grad_shift, sums.channels) {
    require(grad_out.has_shape({features.shape[0], features.shape[1]}),
            "a gradient of the features' shape");
  }

  void allocate(const Context& context) {
    Workspace workspace;
    sums.reserve(workspace);
    workspace.reserve(levels, sums.items());
    workspace.reserve(slopes, sums.items());
    workspace.allocate(context);
  }

  template <class Team>
  GK_SHARED_FN void merge(int64_t item, const Team& team) const {
    const RunSums<A> of = sums;
    const Runs::Cloud cloud = of.runs.cloud(item / of.channels);
    const int64_t c = item % of.channels;
    const auto total = [&](int which) {
      return team.sum(cloud.runs(),
                      [=](int64_t run) { return of.of(cloud.first_run + run, which)[c]; });
    };
    const double plain = total(0), centred = total(1);
    if (!team.leads()) return;
    of.totals[item] = {plain, cloud.rows > 0 ? centred * tail.inverse_deviation(item) : 0};
    if (!of.finishes_apart()) finish(item);
  }

  GK_SHARED_FN void finish(int64_t item) const {
    const int64_t c = item % sums.channels, first = item - c, leader = c / sums.group * sums.group;
    double level = 0, slope = 0;
    for (int64_t other = leader; other < leader + sums.group; ++other) {
      const double scale = tail.affine(other, first).scale;
      level += scale * sums.totals[first + other].first;
      slope += scale * sums.totals[first + other].second;
    }
    const double values = double(sums.runs.cloud(item / sums.channels).rows * sums.group);
    levels[item] = from_batch ? A(level / values) : 0;
    slopes[item] = from_batch ? A(slope * tail.inverse_deviation(item) / values) : 0;
    if (first > 0) return;
    Two<double> of_all{0, 0};
    for (int64_t at = c; at < sums.items(); at += sums.channels) of_all = of_all + sums.totals[at];
    grad_shift.set(c, A(of_all.first)), grad_gain.set(c, A(of_all.second));
  }

  static GK_SHARED_FN A of_a_feature(A gradient, A value, Affine<A> affine, A level, A slope) {
    // With running statistics there is no slope, and an infinite feature must not make a NaN.
    const A tilt = slope == 0 ? A(0) : (value - affine.mean) * slope;
    return rounded_product(gradient, affine.scale) - level - tilt;
  }
};

}  // namespace gridkit
