// How the CPU kernels cut the output channels into blocks that fit in registers.
#pragma once

#include <cstdlib>
#include <memory>

#include "common/pages.h"
#include "common/parallel.h"
#include "common/simd.h"
#include "sparse/conv.h"

namespace gridkit {

// A register kernel holds kRowsOf<V> rows of V vectors, beside V operands and one broadcast.
constexpr int kMaxVectors = kVectorRegisters == 32 ? 4 : 2;
template <int V>
constexpr int kRowsOf = smaller(8, (kVectorRegisters - V - 1) / V);

// For so few rows, preparing the weights would cost more than using them.
constexpr int kFewRows = 256;

template <class A, int kMost = kMaxVectors>
class ColumnBlocks {
 public:
  static constexpr int kLanes = Simd<A>::kLanes;

  explicit ColumnBlocks(int channels)
      : channels_(channels),
        vectors_(int(ceil_div(channels, kLanes))),
        count_(int(ceil_div(vectors_, kMost))) {}

  int count() const { return count_; }
  int padded_total() const { return vectors_ * kLanes; }
  int begin(int block) const { return int(int64_t(vectors_) * block / count_) * kLanes; }
  int padded(int block) const { return begin(block + 1) - begin(block); }
  // No block is wider than the last.
  int widest() const { return padded(count_ - 1); }
  int width(int block) const { return smaller(padded(block), channels_ - begin(block)); }

  // Calls body with the block's number of vectors as a type.
  template <int V = kMost, class Body>
  void with_vectors(int block, const Body& body) const {
    if (padded(block) == V * kLanes) return body(std::integral_constant<int, V>{});
    if constexpr (V > 1) with_vectors<V - 1>(block, body);
  }

 private:
  int channels_, vectors_, count_;
};

// What one lane of a register holds for the values of two channels, or of two rows.
GK_SHARED_FN float paired(BFloat16 low, BFloat16 high) {
  return bit_cast<float>(uint32_t{high.bits} << 16 | low.bits);
}

// The ways to multiply: see "Products on the CPU" in docs/kernels.md.
enum class Products { all, nonzero, paired, amx };

// The weight gradient adds this many terms at a time. A paired term holds two pairs.
constexpr int kPiece = 96, kLongestPiece = 2 * kPiece;

// The rows of some pairs, and where their sum goes.
template <class T>
struct Piece {
  int pairs = 0;
  const T *x[kLongestPiece], *g[kLongestPiece];
  Wide<T>* out;
};

// Uninitialised, and aligned to a cache line.
template <class A>
std::unique_ptr<A[], void (*)(void*)> scratch(int64_t count) {
  void* memory = std::aligned_alloc(64, (count * sizeof(A) + 64) / 64 * 64);
  if (memory == nullptr) throw std::bad_alloc();
  return {static_cast<A*>(memory), std::free};
}

// As collect_pairs, for a packed map whose entries cannot be copied as they are.
__attribute__((cold)) inline int collect_singly(const Map& map, int offset, int64_t begin,
                                                int count, int32_t* sources, int32_t* places) {
  int found = 0;
  for (int c = 0; c < count; ++c) {
    sources[found] = map.source(offset, begin + c), places[found] = c;
    found += sources[found] >= 0;
  }
  return found;
}

// The pairs of one offset among `count` columns from `begin` on: their input rows, and their
// columns less `begin`. Both lists need room for kCompactionSlack more. Returns their number.
__attribute__((noinline)) inline int collect_pairs(const Map& map, int offset, int64_t begin,
                                                   int count, int32_t* sources, int32_t* places) {
  const bool last = offset + 1 == map.offsets;
  if (count == 0) return 0;
  if (!map.packed) {
    const int32_t* entries = map.table + offset * map.columns + begin;
    if (!last) prefetch_row(entries + map.columns, count);
    return keep_present(entries, count, map.rows, sources, places);
  }
  const int skipped = int(begin % Mark::kColumns);
  const Mark first = map.mark(offset, begin);
  const int64_t start =
      int64_t(first.start) + __builtin_popcount(first.present & ((1u << skipped) - 1));
  if (!last) prefetch_row(map.table + map.mark(offset + 1, begin).start, count / 4);
  int found = 0;
  for (int at = -skipped; at < count; at += Mark::kColumns) {
    uint32_t present = map.mark(offset, begin + at).present;
    if (at < 0) present &= ~0u << skipped;
    if (count - at < Mark::kColumns) present &= (1u << (count - at)) - 1;
    found += list_bits(present, at, places + found);
  }
  if (start >= 0 && start + found <= map.table_size) {
    memcpy(sources, map.table + start, found * sizeof *sources);
    int strays = 0;
    for (int p = 0; p < found; ++p) strays += !is_index(sources[p], map.rows);
    if (strays == 0) return found;
  }
  return collect_singly(map, offset, begin, count, sources, places);
}

// Widens `count` values, and pads them with zeros to whole vectors.
template <class T>
GK_SHARED_FN void widen_row(Wide<T>* to, const T* from, int count) {
  using S = Simd<Wide<T>>;
  const int whole = count / S::kLanes * S::kLanes;
  for (int at = 0; at < whole; at += S::kLanes) {
    if constexpr (std::is_same_v<T, Wide<T>>) {
      S::store(to + at, S::load(from + at));
    } else {
      GK_INDEPENDENT
      for (int lane = 0; lane < S::kLanes; ++lane) to[at + lane] = widen(from[at + lane]);
    }
  }
  if (whole == count) return;
  S::store(to + whole, typename S::Vector{});
  for (int at = whole; at < count; ++at) to[at] = widen(from[at]);
}

}  // namespace gridkit
