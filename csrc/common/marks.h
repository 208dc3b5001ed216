// Numbers the items that pass a test on a GPU, in their order and in one launch.
#pragma once

#include "common/device.h"
#include "common/workspace.h"

namespace gridkit {

// A word has a bit for each of 32 items. A warp counts a stretch of words, and the last block to
// finish adds up the stretches.
struct Marks {
  static constexpr int kMostStretches = 8192;  // About the warps that a large GPU runs at once.

  struct Word {
    uint32_t bits;
    int32_t before;  // The marks in the earlier words of its stretch.
  };

  struct Place {
    bool is_marked;
    int64_t before;  // The marks on all earlier items.
  };

  int64_t words;
  int shift = 0;  // A stretch has 2^shift words.
  Word* all = nullptr;
  int64_t* bases = nullptr;     // The marks before each stretch, and at last their total.
  int32_t* arrivals = nullptr;  // An earlier launch must set it to -1.

  explicit Marks(int64_t words) : words(words) {
    require(words <= INT32_MAX, "fewer than 2^36 rows times offsets");
    while (stretches() > kMostStretches) ++shift;
  }

  void reserve(Workspace& workspace) {
    workspace.reserve(all, words);
    workspace.reserve(bases, stretches() + 1);
    workspace.reserve(arrivals, 1);
  }

  GK_SHARED_FN int stretches() const { return int((words + (1 << shift) - 1) >> shift); }
  __device__ int64_t total() const { return bases[stretches()]; }

  __device__ Place place(int64_t word, int bit) const {
    if (word == words) return {false, total()};
    const Word own = all[word];
    const int64_t before = bases[word >> shift] + own.before;
    return {(own.bits >> bit & 1) != 0, before + count_bits(own.bits & ((1u << bit) - 1))};
  }
};

struct MarkBooks {
  int64_t of_threads[kBlockSize];
  bool is_last;
};

// Turns each stretch's count into that of the stretches before it.
__device__ __forceinline__ void add_up_stretches(const Marks& marks, MarkBooks& books) {
  const int count = marks.stretches(), each = (count + kBlockSize - 1) / kBlockSize;
  const int first = smaller<int>(threadIdx.x * each, count), end = smaller(first + each, count);
  int64_t own = 0, before = 0;
#pragma unroll 8
  for (int at = first; at < end; ++at) own += marks.bases[at];
  books.of_threads[threadIdx.x] = own;
  __syncthreads();
#pragma unroll 8
  for (unsigned other = 0; other < threadIdx.x; ++other) before += books.of_threads[other];
  for (int at = first; at < end; ++at) {
    const int64_t marked = marks.bases[at];
    marks.bases[at] = before, before += marked;
  }
  if (threadIdx.x == kBlockSize - 1) marks.bases[count] = before;
}

template <class Test, int Batch>
__global__ void mark_kernel(const Marks marks, const Test test) {
  const int64_t stretch = first_item() / kWarpSize;
  const int64_t end = smaller(marks.words, (stretch + 1) << marks.shift);
  int32_t marked = 0;
  // Several tests before their stores, so that their loads are in flight together.
  for (int64_t first = stretch << marks.shift; first < end; first += Batch) {
    bool passes[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i)
      passes[i] = test(smaller(first + i, end - 1) * kWarpSize + lane_index());
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      if (first + i >= end) break;
      const uint32_t bits = ballot(passes[i]);
      if (lane_index() == 0) marks.all[first + i] = {bits, marked};
      marked += count_bits(bits);
    }
  }
  if (lane_index() == 0 && stretch < marks.stretches()) marks.bases[stretch] = marked;
  MarkBooks& books = *shared_memory<MarkBooks>();
  __syncthreads();
  if (threadIdx.x == 0) {
    device_fence();
    books.is_last = atomic_fetch_add(marks.arrivals, 1) + 2 == int(gridDim.x);
    device_fence();
  }
  __syncthreads();
  if (books.is_last) add_up_stretches(marks, books);
}

template <int Batch = 1, class Test>
void mark(const Context& context, const Marks& marks, const Test& test) {
  const unsigned blocks = larger<unsigned>(1, ceil_div(marks.stretches(), kBlockSize / kWarpSize));
  launch(context, mark_kernel<Test, Batch>, {blocks, kBlockSize, sizeof(MarkBooks)}, marks, test);
}

}  // namespace gridkit
