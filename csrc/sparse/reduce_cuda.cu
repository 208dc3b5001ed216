// A thread reduces 16 bytes of one output row, and has several input rows in flight.
#include "common/sorting.h"
#include "sparse/kernels.h"
#include "sparse/reduce.h"
#include "sparse/row_walk.h"

namespace gridkit {
namespace {

constexpr int kInFlight = 4;

// The state of one thread.
template <class R, class T = typename R::Element, class A = typename R::A>
class ChunkReduction {
  static constexpr int kWidth = kChunk<T>;

 public:
  __device__ ChunkReduction(const R& reducer, bool chunked, int channel, int64_t target)
      : reducer_(reducer), chunked_(chunked), channel_(channel), target_(target) {
#pragma unroll
    for (int e = 0; e < kWidth; ++e) rows_.at[e] = -1;
  }

  __device__ __forceinline__ void add(const Term (&terms)[kInFlight]) {
    Chunk<T> inputs[kInFlight];
    Run<typename R::Other, kWidth> others[kInFlight] = {};
    Wide<T> weights[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (terms[i].source < 0) continue;
      inputs[i] = read(reducer_.in + terms[i].source * reducer_.channels);
      if constexpr (R::kReadsOthers) others[i] = read(reducer_.others(terms[i]));
      weights[i] = reducer_.weight(terms[i]);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (terms[i].source < 0) continue;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        reducer_.add(values_.at[e], rows_.at[e],
                     {widen(inputs[i].at[e]), weights[i], others[i].at[e], int32_t(terms[i].source),
                      int32_t(target_)});
      }
    }
  }

  __device__ __forceinline__ void merge(const Segments<A>& lists, int64_t place) {
    const auto values = read(lists.values + place);
    const auto rows = R::kHasWinners ? read(lists.rows + place) : rows_;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) R::merge(values_.at[e], rows_.at[e], values.at[e], rows.at[e]);
  }

  __device__ __forceinline__ void leave(const Segments<A>& lists, int64_t place) const {
    write(lists.values + place, values_);
    if constexpr (R::kHasWinners) write(lists.rows + place, rows_);
  }

  __device__ __forceinline__ void finish(int64_t divisor) {
    if (divisor != 1) {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) values_.at[e] /= A(divisor);
    }
    Sums<T> results{};
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      if (e < count()) results.at[e] = reducer_.result(values_.at[e], channel_ + e);
    }
    const int64_t row = target_ * reducer_.channels;
    if constexpr (R::kHasWinners) write(reducer_.winners + row, rows_);
    if (sizeof(T) > 2 || reducer_.out.is_wide) return write(reducer_.out.as_wide() + row, results);
    write_sums(reducer_.out.as_narrow() + row + channel_, results, count(), chunked_);
  }

 private:
  __device__ int count() const { return int(reducer_.channels) - channel_; }

  template <class U>
  __device__ __forceinline__ Run<U, kWidth> read(const U* row) const {
    return read_run<kWidth>(row + channel_, count(), chunked_);
  }

  template <class U>
  __device__ __forceinline__ void write(U* row, const Run<U, kWidth>& values) const {
    write_run(row + channel_, values, count(), chunked_);
  }

  const R& reducer_;
  const bool chunked_;
  const int channel_;
  const int64_t target_;
  Run<A, kWidth> values_{};
  Run<int32_t, kWidth> rows_;
};

template <class Lists, class R>
__global__ void __launch_bounds__(kBlockSize, 2)
    lists_kernel(const Lists lists, const R reducer, const RowThreads<typename R::Element> threads,
                 bool chunked) {
  const int64_t list = int64_t(blockIdx.x / threads.slabs) * threads.down + threads.row();
  const int channel = threads.channel(blockIdx.x);
  if (threads.row() >= threads.down || list >= lists.count()) return;
  const Span span = lists.span(list);
  if constexpr (kHasPieces<Lists>) {
    const bool notes_the_size = !lists.of_pieces && lists.sizes != nullptr && channel == 0;
    if (notes_the_size) lists.sizes[list] = lists.divisor(list, span);
  }
  if (channel >= reducer.channels) return;
  ChunkReduction<R> own(reducer, chunked, channel, list);
  const auto add_entries = [&](Span entries) {
#pragma unroll 1
    for (int64_t at = entries.begin; at < entries.end; at += kInFlight) {
      Term terms[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        terms[i] = at + i < entries.end ? lists.term(list, at + i) : Term{-1, 0};
      }
      own.add(terms);
    }
  };
  if constexpr (kHasPieces<Lists>) {
    lists.walk(span, add_entries, [&](int64_t place, int64_t count) {
#pragma unroll 2
      for (int64_t piece = 0; piece < count; ++piece)
        own.merge(lists, place + piece * lists.channels);
    });
    if (lists.of_pieces) {
      if (span.begin < span.end) own.leave(lists, lists.place(lists.levels + 1, list));
      return;
    }
  } else {
    add_entries(span);
  }
  own.finish(lists.divisor(list, span));
}

constexpr int kOffsetsAtOnce = 32;

// Most of a window's entries do not exist. So a thread for each row copies those to shared memory
// and notes which do, and the threads along the row then walk only those.
template <class R>
__global__ void __launch_bounds__(kBlockSize, 2)
    windows_kernel(const Map map, const R reducer, const RowThreads<typename R::Element> threads,
                   bool chunked) {
  const int down = threads.down, row = threads.row(), channel = threads.channel(blockIdx.x);
  const int64_t first = int64_t(blockIdx.x / threads.slabs) * down;
  const int rows = int(smaller<int64_t>(down, map.columns - first));
  const bool works = row < rows && channel < reducer.channels;
  uint32_t* present = shared_memory<uint32_t>();
  int32_t* sources = shared_memory<int32_t>() + down;  // [kOffsetsAtOnce, down]
  ChunkReduction<R> own(reducer, chunked, channel, works ? map.target(first + row) : 0);
#pragma unroll 1
  for (int done = 0; done < map.offsets; done += kOffsetsAtOnce) {
    __syncthreads();
    if (int(threadIdx.x) < rows) {
      int32_t entries[kOffsetsAtOnce];
      const int32_t* entry = map.table + done * map.columns + first + threadIdx.x;
#pragma unroll
      for (int k = 0; k < kOffsetsAtOnce; ++k, entry += map.columns) {
        entries[k] = done + k < map.offsets ? *entry : -1;
      }
      uint32_t bits = 0;
#pragma unroll
      for (int k = 0; k < kOffsetsAtOnce; ++k) {
        sources[k * down + threadIdx.x] = entries[k];
        bits |= uint32_t(is_index(entries[k], map.rows)) << k;
      }
      present[threadIdx.x] = bits;
    }
    __syncthreads();
#pragma unroll 1
    for (uint32_t left = works ? present[row] : 0; left != 0;) {
      Term terms[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, left &= left - 1) {
        const int k = left != 0 ? trailing_zeros(left) : 0;
        terms[i] = {left != 0 ? sources[k * down + row] : -1, done + k};
      }
      own.add(terms);
    }
  }
  if (works) own.finish(1);
}

template <class Lists, class R>
void reduce(const Context& context, const Lists& lists, const R& reducer) {
  using T = typename R::Element;
  const RowThreads<T> threads(reducer.channels);
  // The arrays that this does not name are outputs and workspaces, which start at a chunk.
  const bool chunked =
      is_chunked(reducer.in, int(reducer.channels)) && is_aligned(reducer.others({0, 0}));
  const unsigned blocks = unsigned(ceil_div(lists.count(), threads.down) * threads.slabs);
  if constexpr (std::is_same_v<Lists, Windows>) {
    const size_t bytes = (1 + kOffsetsAtOnce) * threads.down * sizeof(int32_t);
    launch(context, windows_kernel<R>, {blocks, kBlockSize, bytes}, lists.map, reducer, threads,
           chunked);
  } else {
    launch(context, lists_kernel<Lists, R>, {blocks}, lists, reducer, threads, chunked);
  }
}

struct WriteKey {
  Grouping grouping;
  uint64_t* keys;
  int32_t* entries;

  __device__ void operator()(int64_t entry) const {
    keys[entry] = grouping.key_of(grouping.segment_of(entry)), entries[entry] = int32_t(entry);
  }
};

// Completes a grouping, by a stable sort.
class Grouper {
 public:
  Grouper(const Context& context, Workspace& workspace, Grouping& grouping) : grouping_(grouping) {
    if (grouping.targets == nullptr) return;
    const int bits = 64 - __builtin_clzll(grouping.key_of(0) | 1);
    sorting_.reserve(context, workspace, int32_t(grouping.total), bits);
  }

  void group(const Context& context) {
    if (grouping_.targets == nullptr) return;
    for_each(context, grouping_.total, WriteKey{grouping_, sorting_.keys(), sorting_.values()});
    sorting_.sort(context);
    grouping_.keys = sorting_.keys(), grouping_.entries = sorting_.values();
  }

 private:
  Grouping& grouping_;
  Sorting sorting_;
};

}  // namespace
}  // namespace gridkit

#include "sparse/reduce_kernels.h"
