// Small kernels, each right or with one planted bug, to prove that the emulator's checks can fail.
#include <algorithm>
#include <string>

#include "common/wgmma.h"

namespace {

using namespace gridkit;

constexpr int kThreads = 64, kBlocks = 2, kItems = kThreads * kBlocks;

struct alignas(16) Quad {
  float values[4];
};

// Given an input of ones, each of these leaves kItems as the sum of `out`.
using Kernel = void (*)(const float* in, float* out, bool bug);

__global__ void global_overrun(const float* in, float* out, bool bug) {
  out[first_item()] = in[first_item() + bug];
}

__global__ void shared_overrun(const float* in, float* out, bool bug) {
  float* mine = shared_memory<float>() + threadIdx.x + bug;
  *mine = in[first_item()];
  out[first_item()] = *mine;
}

__global__ void misaligned_access(const float* in, float* out, bool bug) {
  out[first_item()] = reinterpret_cast<const Quad*>(in + bug)->values[threadIdx.x % 4];
}

__global__ void missing_barrier(const float* in, float* out, bool bug) {
  shared_memory<float>()[threadIdx.x] = in[first_item()];
  if (!bug) __syncthreads();
  out[first_item()] = shared_memory<float>()[kThreads - 1 - threadIdx.x];
}

__global__ void non_atomic_sum(const float* in, float* out, bool bug) {
  if (bug) {
    out[blockIdx.x] += in[first_item()];
  } else {
    atomic_add(out + blockIdx.x, in[first_item()]);
  }
}

__global__ void race_between_blocks(const float* in, float* out, bool bug) {
  out[bug ? threadIdx.x : first_item()] += in[first_item()];
}

__global__ void return_before_shuffle(const float* in, float* out, bool bug) {
  if (bug && threadIdx.x == 3) return;
  out[first_item()] = shuffle_xor(in[first_item()], 1);
}

__global__ void return_before_barrier(const float* in, float* out, bool bug) {
  if (bug && threadIdx.x == 3) return;
  __syncthreads();
  out[first_item()] = in[first_item()];
}

// Two groups are committed, and the second is read.
template <int InFlight>
__device__ void copy_then_read(const float* in, float* out, bool wait) {
  float* staged = shared_memory<float>();
  commit_copies();
  if (threadIdx.x % 4 == 0) ChunkCopy().start(staged + threadIdx.x, in + first_item(), true);
  commit_copies();
  if (wait) wait_for_copies<InFlight>();
  __syncthreads();
  out[first_item()] = staged[threadIdx.x];
}

__global__ void missing_wait(const float* in, float* out, bool bug) {
  copy_then_read<0>(in, out, !bug);
}

__global__ void off_by_one_wait(const float* in, float* out, bool bug) {
  bug ? copy_then_read<1>(in, out, true) : copy_then_read<0>(in, out, true);
}

enum Omission {
  kNothing,
  kCopyWait,
  kCopyFence,
  kBarrier,
  kRegisterFence,
  kCommit,
  kProductWait,
  kAWarp
};

// A panel of ones times itself: each sum of 16 terms is 16.
__global__ void warpgroup_product(const Half* ones, float* out, Omission omitted) {
  char* panel = panel_memory<char>();
  for (unsigned at = threadIdx.x * 16; at < kPanelBytes; at += kWarpgroupSize * 16) {
    ChunkCopy().start(panel + at, ones, true);
  }
  commit_copies();
  if (omitted != kCopyWait) wait_for_copies<0>();
  if (omitted != kCopyFence) show_copies_to_products();
  if (omitted != kBarrier) __syncthreads();
  float sums[32] = {};
  if (omitted != kRegisterFence) begin_products();
  if (omitted != kAWarp || threadIdx.x >= kWarpSize) {
    start_product<Half, 64, false, false>(sums, descriptor(panel), descriptor(panel));
  }
  if (omitted != kCommit) commit_products();
  if (omitted != kProductWait) wait_for_products();
  out[threadIdx.x] = sums[threadIdx.x % 32];
}

struct Named {
  const char* name;
  Kernel kernel;
};

#define NAMED(kernel) {#kernel, kernel}
constexpr Named kKernels[] = {
    NAMED(global_overrun),        NAMED(shared_overrun),        NAMED(misaligned_access),
    NAMED(missing_barrier),       NAMED(non_atomic_sum),        NAMED(race_between_blocks),
    NAMED(return_before_shuffle), NAMED(return_before_barrier), NAMED(missing_wait),
    NAMED(off_by_one_wait),
};

}  // namespace

// Whether the kernel's result is right.
extern "C" __attribute__((visibility("default"))) bool run_planted(const char* name, bool bug) {
  float *in = nullptr, *out = nullptr, sum = 0;
  cudaMalloc(reinterpret_cast<void**>(&in), kItems * sizeof(float));
  cudaMalloc(reinterpret_cast<void**>(&out), kItems * sizeof(float));
  for (int item = 0; item < kItems; ++item) in[item] = 1, out[item] = 0;
  for (const Named& each : kKernels) {
    if (each.name != std::string(name)) continue;
    launch(Context{}, each.kernel, {kBlocks, kThreads, kThreads * sizeof(float)}, in, out, bug);
  }
  for (int item = 0; item < kItems; ++item) sum += out[item];
  cudaFree(in), cudaFree(out);
  return sum == kItems;
}

extern "C" __attribute__((visibility("default"))) bool run_product(int omitted) {
  alignas(16) Half ones[8];
  std::fill_n(ones, 8, narrow<Half>(1));
  float out[kWarpgroupSize];
  launch(Context{}, warpgroup_product, {1, kWarpgroupSize, kPanelBytes}, &ones[0], &out[0],
         Omission(omitted));
  return std::count(out, out + kWarpgroupSize, 16) == kWarpgroupSize;
}

// The first block adds 1 for each of its threads. Returns how much of that the second one sees.
extern "C" __attribute__((visibility("default"))) int adds_seen_by_a_later_block() {
  int32_t total = 0, seen = -1;
  const auto kernel = +[](int32_t* total, int32_t* seen) {
    if (blockIdx.x == 0) atomic_add(total, 1);
    if (first_item() == kThreads) *seen = atomic_fetch_add(total, 0);
  };
  launch(Context{}, kernel, {kBlocks, kThreads}, &total, &seen);
  return total == kThreads ? seen : -1;
}

// The error that a launch of this shape gets.
extern "C" __attribute__((visibility("default"))) int launch_error(unsigned rows, int threads,
                                                                   size_t shared_bytes) {
  try {
    launch(Context{}, +[] {}, {dim3(1, rows), threads, shared_bytes});
  } catch (const CudaError& error) {
    return error.code;
  }
  return 0;
}
