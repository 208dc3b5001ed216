// The products of a warpgroup. One may read its operands at any time from its start to its wait, so
// they must be in place at both. Until the wait, its sums are NaN.
#include <algorithm>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "common/scalar.h"
#include "emulator.h"
#include "fragments.h"

#ifdef EMULATOR_TSAN
extern "C" void AnnotateIgnoreWritesBegin(const char* file, int line);
extern "C" void AnnotateIgnoreWritesEnd(const char* file, int line);
#endif

namespace emulator {
namespace {

// These books are the hardware's. TSan would see the C library's work on them as a kernel's.
struct Unseen {
#ifdef EMULATOR_TSAN
  Unseen() { AnnotateIgnoreWritesBegin(__FILE__, __LINE__); }
  ~Unseen() { AnnotateIgnoreWritesEnd(__FILE__, __LINE__); }
#else
  Unseen() {}
#endif
};

constexpr int kDepth = 16, kWarpgroupSize = 128, kMostThreads = 1024;
constexpr uint32_t kReserved = 1024;  // The driver's part of shared memory, which comes first.

struct Started {
  Product product;
  uint64_t group;
};

struct Thread {
  std::vector<uint32_t> arrived;  // The chunks that it has copied since its last fence.
  std::vector<Started> started;
  std::vector<float> sums;  // Their true values, while products are under way.
  float* registers = nullptr;
  uint64_t groups = 0, history = 0;
  bool has_begun = false;
};

Thread threads[kMostThreads];
std::vector<uint8_t> is_hidden;  // For each chunk: a product could still read its old bytes.

std::set<std::tuple<int, bool, bool, bool>> forms;  // Of the products so far.

Thread& self() { return threads[thread_number()]; }

uint32_t chunk_at(const void* address) { return (shared_address(address) - kReserved) / 16; }

// The place of the chunk that holds a term of a row or a column, as the descriptor says.
uint32_t chunk_of(Operand operand, int index, int term) {
  const auto field = [&](int shift) { return uint32_t(operand.descriptor >> shift & 0x3fff) * 16; };
  const uint32_t start = field(0), leading = field(16), stride = field(32);
  const uint32_t address =
      operand.is_transposed
          ? start + index / 64 * leading + term / 8 * stride + term % 8 * 128 + index % 64 * 2
          : start + index / 8 * stride + index % 8 * 128 + term * 2;
  const uint32_t chunk = ((address ^ (address >> 7 & 7) << 4) - kReserved) / 16;
  if (chunk >= is_hidden.size()) fail("a product reads outside shared memory");
  if (is_hidden[chunk]) fail("a product reads a copy that has not been waited for and fenced");
  return chunk;
}

// All of an operand, as values[term][index].
template <int Most>
void read(Operand operand, bool is_half, int first, int count, float (&values)[kDepth][Most]) {
  if (operand.descriptor >> 46 != 1 << 16) fail("a descriptor of a kind that has no twin");
  const auto* memory = static_cast<const uint16_t*>(shared_memory());
  const bool across = operand.is_transposed;
  for (int term = 0; term < kDepth; term += across ? 1 : 8) {
    for (int index = 0; index < count; index += across ? 8 : 1) {
      const uint16_t* bits = memory + 8 * chunk_of(operand, first + index, term);
      for (int e = 0; e < 8; ++e) {
        values[across ? term : term + e][across ? index + e : index] =
            is_half ? widen(gridkit::Half{bits[e]}) : widen(gridkit::BFloat16{bits[e]});
      }
    }
  }
}

// The 16 rows of a product that one warp gets.
struct Rows {
  Product of;
  int warp;
  float sums[16][256];

  void compute() {
    static float left[kDepth][16], right[kDepth][256];
    read(of.left, of.is_half, warp % 4 * 16, 16, left);
    read(of.right, of.is_half, 0, of.width, right);
    for (int row = 0; row < 16; ++row) {
      std::fill_n(sums[row], of.width, 0.0f);
      for (int term = 0; term < kDepth; ++term) {
        for (int c = 0; c < of.width; ++c) sums[row][c] += left[term][row] * right[term][c];
      }
    }
  }
};

// All lanes of the warp call this, and the first works for them.
const Rows& rows_of(const Product& product) {
  static Rows rows;
  const Offer* offers = exchange({{product.left.descriptor, product.right.descriptor}});
  if (!std::equal(offers->words, offers->words + 2, offers[lane()].words)) {
    fail("the lanes of a warp start different products");
  }
  if (lane() == 0) rows.of = product, rows.warp = thread_number() / 32, rows.compute();
  return rows;
}

}  // namespace

// How many different instructions have run since the last call.
extern "C" __attribute__((visibility("default"))) int emulator_take_product_forms() {
  return int(std::exchange(forms, {}).size());
}

uint32_t shared_address(const void* pointer) {
  return kReserved + (static_cast<const char*>(pointer) - static_cast<char*>(shared_memory()));
}

void start_warpgroups(int count, size_t shared_bytes) {
  if (architecture() != 90) return;
  const Unseen unseen;
  std::fill_n(threads, count, Thread{});
  is_hidden.assign(shared_bytes / 16, false);
}

void check_warpgroups(int count) {
  for (int number = 0; architecture() == 90 && number < count; ++number) {
    if (threads[number].history != threads[number / kWarpgroupSize * kWarpgroupSize].history) {
      fail("the warps of a warpgroup started different products");
    }
  }
}

void copy_starts(const void* to) {
  if (architecture() == 90) is_hidden.at(chunk_at(to)) = true;
}

void copy_arrives(const void* to) {
  const Unseen unseen;
  if (architecture() == 90) self().arrived.push_back(chunk_at(to));
}

void show_copies() {
  for (const uint32_t chunk : self().arrived) is_hidden[chunk] = false;
  self().arrived.clear();
}

void begin_products() { self().has_begun = true; }

void start_product(const Product& product) {
  if (architecture() != 90) fail("this GPU has no warpgroup products");
  const Unseen unseen;
  Thread& thread = self();
  if (!thread.has_begun) fail("a product starts without the fence for its registers");
  rows_of(product);
  forms.emplace(product.width, product.is_half, product.left.is_transposed,
                product.right.is_transposed);
  if (thread.started.empty()) thread.sums.clear(), thread.registers = product.sums;
  if (thread.registers != product.sums) fail("products into two sets of sums have no twin");
  for (size_t i = thread.sums.size(); i < size_t(product.width / 2); ++i) {
    thread.sums.push_back(std::exchange(product.sums[i], NAN));
  }
  thread.started.push_back({product, thread.groups});
  thread.history = (thread.history * 31 + product.left.descriptor) * 31 + product.right.descriptor;
}

void commit_products() { ++self().groups; }

void wait_for_products(int in_flight) {
  const Unseen unseen;
  Thread& thread = self();
  thread.has_begun = false;
  auto& started = thread.started;
  while (!started.empty() && started[0].group + in_flight < thread.groups) {
    const Rows& rows = rows_of(started[0].product);
    for (int i = 0; i < started[0].product.width / 2; ++i) {
      const Element at = sum_element(lane(), i % 4);  // In each 8 columns, as for mma.
      thread.sums[i] += rows.sums[at.row][i / 4 * 8 + at.column];
    }
    started.erase(started.begin());
    if (started.empty()) std::copy(thread.sums.begin(), thread.sums.end(), thread.registers);
  }
}

}  // namespace emulator
