// Normalisation on a GPU. Each way takes three launches: the sums of each run of rows, their
// merging, and the pass that applies the result. Groups or several clouds take a fourth.
#include "sparse/kernels.h"
#include "sparse/norm.h"
#include "sparse/row_walk.h"

namespace gridkit {
namespace {

template <class T, class A = Wide<T>>
__global__ void __launch_bounds__(kBlockSize, 2)
    moments_kernel(const RowWalk<T> walk, const T* features, const Statistics<T> job) {
  if (first_item() == 0) job.count_batch();
  const auto part = walk.part(false);
  if (part.run.rows == 0) return;
  // Around the thread's first row. It has so few others that an outlier there costs little.
  Sums<T> centres{}, sums{}, squares{};
  if (part.steps > 0) centres = read_wide(features + walk.at(part, 0), part.count, walk.chunked);
#pragma unroll 4
  for (int step = 1; step < part.steps; ++step) {
    const Sums<T> values = read_wide(features + walk.at(part, step), part.count, walk.chunked);
#pragma unroll
    for (int e = 0; e < kChunk<T>; ++e) {
      const A distance = values.at[e] - centres.at[e];
      sums.at[e] += distance, squares.at[e] += distance * distance;
    }
  }
  auto& block = *shared_memory<BlockSums<T, 3>>();
  block.of_threads[0][threadIdx.x] = centres;
  block.of_threads[1][threadIdx.x] = sums;
  block.of_threads[2][threadIdx.x] = squares;
  const int rows = part.run.rows, fewest = rows / walk.down;
  const auto steps = [&](int row) { return A(fewest + (row < rows - fewest * walk.down)); };
  block.each_channel(walk, [&](int channel, const auto& at) {
    const int threads = smaller(walk.down, rows);
    A moved = 0, sum = 0, spread = 0;
    for (int row = 0; row < threads; ++row)
      moved += steps(row) * (at(0, row) - at(0, 0)) + at(1, row);
    const A centre = at(0, 0) + moved / A(rows);
    for (int row = 0; row < threads; ++row) {
      const A shift = at(0, row) - centre;
      sum += at(1, row) + steps(row) * shift;
      spread += at(2, row) + shift * (2 * at(1, row) + steps(row) * shift);
    }
    job.sums.of(part.number, 0)[channel] = centre;
    job.sums.of(part.number, 1)[channel] = sum;
    job.sums.of(part.number, 2)[channel] = spread;
  });
}

template <class Job>
__global__ void merge_kernel(const Job job) {
  const int64_t item = first_item() / kWarpSize;
  if (item < job.sums.items()) job.merge(item, ByLanes{});
}

template <class Job>
struct Finish {
  Job job;

  __device__ void operator()(int64_t item) const { job.finish(item); }
};

template <class Job>
void merge(const Context& context, const Job& job) {
  constexpr int kWarps = 4;
  const LaunchShape shape{unsigned(ceil_div(job.sums.items(), kWarps)), kWarps * kWarpSize};
  launch(context, merge_kernel<Job>, shape, job);
  if (job.sums.finishes_apart()) for_each(context, job.sums.items(), Finish<Job>{job});
}

// A tail's factors for the channels of one thread. The block works each out once.
template <class T, class A = Wide<T>>
struct OwnAffines {
  static constexpr size_t kSharedBytes = kWarpSize * kChunk<T> * sizeof(Affine<A>);

  Affine<A> at[kChunk<T>];

  __device__ __forceinline__ OwnAffines(const RowWalk<T>& walk,
                                        const typename RowWalk<T>::Part& part,
                                        const Tail<T>& tail) {
    const int own = threadIdx.x % walk.across * kChunk<T>, first = part.channel - own;
    Affine<A>* all = shared_memory<Affine<A>>();
    if (const int c = threadIdx.x; c < walk.across * kChunk<T>) {
      all[c] = first + c < walk.channels ? tail.affine(first + c, part.run.cloud * walk.channels)
                                         : Affine<A>{};
    }
    __syncthreads();
#pragma unroll
    for (int e = 0; e < kChunk<T>; ++e) at[e] = all[own + e];
    __syncthreads();
  }
};

// Without `from_batch`, it also keeps the running statistics as they are now.
template <class T>
__global__ void __launch_bounds__(kBlockSize, 2)
    normalise_kernel(const RowWalk<T> walk, const T* __restrict__ features, const Tail<T> tail,
                     const Statistics<T> job, bool from_batch, T* __restrict__ out) {
  for (int64_t c = first_item(); !from_batch && c < walk.channels; c += item_step()) {
    job.copy_running(c);
  }
  const auto part = walk.part(true);
  const OwnAffines<T> affines(walk, part, tail);
  const bool adds = tail.residual != nullptr;
#pragma unroll 2
  for (int step = 0; step < part.steps; ++step) {
    const int64_t at = walk.at(part, step);
    Sums<T> values = read_wide(features + at, part.count, walk.chunked);
    const auto residual =
        adds ? read_wide(tail.residual + at, part.count, walk.chunked) : Sums<T>{};
#pragma unroll
    for (int e = 0; e < kChunk<T>; ++e) {
      values.at[e] = tail.output(values.at[e], affines.at[e], adds, residual.at[e]);
    }
    write_sums(out + at, values, part.count, walk.chunked);
  }
}

// Rows whose loads are in flight together: as many as the registers hold without a spill.
template <class T>
#if __CUDA_ARCH__ >= 1000
constexpr int kRowsInFlight = sizeof(T) == 2 ? 2 : 4;
#else
constexpr int kRowsInFlight = std::is_same_v<T, BFloat16> ? 2 : 4;
#endif

// Calls visit(at, features, gradients before the ReLU) for each of a thread's rows.
template <bool Chunked, class T, class Visit>
__device__ __forceinline__ void in_batches(const RowWalk<T>& walk,
                                           const typename RowWalk<T>::Part& part,
                                           const NormGradients<T>& job,
                                           const OwnAffines<T>& affines, const Visit& visit) {
  const bool adds = job.tail.residual != nullptr;
  constexpr int kBatch = Chunked ? kRowsInFlight<T> : 1;
#pragma unroll 1
  for (int first = 0; first < part.steps; first += kBatch) {
    int64_t at[kBatch];
    Chunk<T> features[kBatch], grad_out[kBatch], residual[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) at[i] = walk.at(part, smaller(first + i, part.steps - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto read = [&](const T* rows) {
        return read_run<kChunk<T>>(rows + at[i], part.count, Chunked);
      };
      features[i] = read(job.features), grad_out[i] = read(job.grad_out);
      if (adds) residual[i] = read(job.tail.residual);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= part.steps) break;
      Sums<T> values, gradients;
#pragma unroll
      for (int e = 0; e < kChunk<T>; ++e) {
        values.at[e] = widen(features[i].at[e]);
        const auto input =
            job.tail.before_relu(values.at[e], affines.at[e], adds, widen(residual[i].at[e]));
        gradients.at[e] = job.tail.gated(widen(grad_out[i].at[e]), input);
      }
      visit(at[i], values, gradients);
    }
  }
}

template <class T, class... Rest>
__device__ __forceinline__ void each_gradient(const RowWalk<T>& walk, const Rest&... rest) {
  walk.chunked ? in_batches<true>(walk, rest...) : in_batches<false>(walk, rest...);
}

template <class T, class A = Wide<T>>
__global__ void __launch_bounds__(kBlockSize, 2)
    gradient_sums_kernel(const RowWalk<T> walk, const NormGradients<T> job) {
  const auto part = walk.part(false);
  const OwnAffines<T> affines(walk, part, job.tail);
  Sums<T> plain{}, centred{};
  each_gradient(walk, part, job, affines, [&](int64_t, const auto& values, const auto& gradients) {
#pragma unroll
    for (int e = 0; e < kChunk<T>; ++e) {
      plain.at[e] += gradients.at[e];
      centred.at[e] += gradients.at[e] * (values.at[e] - affines.at[e].mean);
    }
  });
  auto& block = *shared_memory<BlockSums<T, 2>>();
  static_assert(sizeof block >= OwnAffines<T>::kSharedBytes);
  block.of_threads[0][threadIdx.x] = plain, block.of_threads[1][threadIdx.x] = centred;
  block.each_channel(walk, [&](int channel, const auto& at) {
    Two<A> total{0, 0};
    for (int row = 0; row < walk.down; ++row) total = total + Two<A>{at(0, row), at(1, row)};
    job.sums.of(part.number, 0)[channel] = total.first;
    job.sums.of(part.number, 1)[channel] = total.second;
  });
}

template <class T>
__global__ void __launch_bounds__(kBlockSize, 2)
    feature_gradients_kernel(const RowWalk<T> walk, const NormGradients<T> job) {
  const auto part = walk.part(true);
  const OwnAffines<T> affines(walk, part, job.tail);
  Sums<T> levels{}, slopes{};
#pragma unroll
  for (int e = 0; e < kChunk<T>; ++e) {
    if (e >= part.count) continue;
    const int64_t item = part.run.cloud * walk.channels + part.channel + e;
    levels.at[e] = job.levels[item], slopes.at[e] = job.slopes[item];
  }
  each_gradient(walk, part, job, affines, [&](int64_t at, const auto& values, Sums<T> gradients) {
    if (job.grad_residual != nullptr) {
      write_sums(job.grad_residual + at, gradients, part.count, walk.chunked);
    }
#pragma unroll
    for (int e = 0; e < kChunk<T>; ++e) {
      gradients.at[e] = job.of_a_feature(gradients.at[e], values.at[e], affines.at[e], levels.at[e],
                                         slopes.at[e]);
    }
    write_sums(job.grad_features + at, gradients, part.count, walk.chunked);
  });
}

}  // namespace

void batch_norm(const Context& context, In features, In entries, In starts, int64_t group, Out mean,
                Out variance, In gain, In shift, double eps, In residual, bool relu,
                bool from_batch, Out batches, double momentum, Out statistics, Out out) {
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    const RowWalk<T> walk(features, entries, starts,
                          {features.address, residual.address, out.address});
    const TailArguments given{mean, variance, gain, shift, eps, residual, relu};
    const Tail<T> tail(
        from_batch ? given.with<Wide<T>>(statistics, walk.runs.clouds, walk.channels) : given,
        features);
    Statistics<T> job(features, walk.runs, group, from_batch, mean, variance, batches, momentum,
                      statistics);
    if (from_batch) {
      Workspace workspace;
      job.sums.reserve(workspace);
      workspace.allocate(context);
      launch(context, moments_kernel<T>, walk.shape(sizeof(BlockSums<T, 3>)), walk,
             static_cast<const T*>(features.data<T>()), job);
      merge(context, job);
    }
    LaunchShape shape = walk.shape(OwnAffines<T>::kSharedBytes);
    shape.grid.x = larger(shape.grid.x, 1u);  // Without rows, there are still the statistics.
    launch(context, normalise_kernel<T>, shape, walk, static_cast<const T*>(features.data<T>()),
           tail, job, from_batch, out.data<T>());
  });
}

void batch_norm_backward(const Context& context, In grad_out, In features, In entries, In starts,
                         int64_t group, In statistics, In gain, In shift, double eps, In residual,
                         bool relu, bool from_batch, Out grad_features, Out grad_residual,
                         Out grad_gain, Out grad_shift) {
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    const RowWalk<T> walk(features, entries, starts,
                          {grad_out.address, features.address, residual.address,
                           grad_features.address, grad_residual.address});
    const TailArguments given{{}, {}, gain, shift, eps, residual, relu};
    NormGradients<T> job(grad_out, features, statistics, given, walk.runs, group, from_batch,
                         grad_features, grad_residual, grad_gain, grad_shift);
    job.allocate(context);
    launch(context, gradient_sums_kernel<T>, walk.shape(sizeof(BlockSums<T, 2>)), walk, job);
    merge(context, job);
    launch(context, feature_gradients_kernel<T>, walk.shape(OwnAffines<T>::kSharedBytes), walk,
           job);
  });
}

}  // namespace gridkit
