// What the emulator offers to the twins of csrc/common/device.h.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace emulator {

struct Launch {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
  void (*body)(const void*);
  const void* closure;
  const void* kernel;
};

// Refuses what a GPU refuses, applies any planted fault, and otherwise calls run().
void submit(const Launch& launch);

struct Schedule {
  uint64_t seed;   // Decides the order of blocks and warps, and where threads yield.
  bool late_adds;  // See defer().
};
// Runs every thread.
void run(const Launch& launch, Schedule schedule);

// The GPU that the environment names.
int chosen_architecture();
// What the running kernel claims to be compiled for.
int architecture();
void* shared_memory();
int thread_number();  // In its block.
int lane();
// What any thread did before its fence happens before what follows a later one.
void fence();
// Lets other threads of the warp go first, now and then.
void maybe_yield();

// An atomic addition whose result no thread reads.
struct Add {
  void* to;
  double value;
  void (*apply)(void* to, double value);
};
// A GPU's thread does not wait for such an addition. If the schedule has late adds, this keeps it
// until the thread's next barrier or else the end of the launch, and returns true.
bool defer(const Add& add);
// Applies what the calling thread has deferred for this address, as its own atomics stay in order.
void settle(const void* address);

struct Offer {
  uint64_t words[6];
};
// Waits for all 32 lanes and returns their offers. Like a shuffle, it orders no memory.
const Offer* exchange(const Offer& mine);

// A lane's elements of the left and then the right operand, `packed` from each register.
struct alignas(Offer) Operands {
  float values[12];
};
void multiply_accumulate(float (&sums)[4], const Operands& mine, int packed);

// The calling thread's asynchronous copies.
struct Copies {
  static constexpr unsigned kCapacity = 64;
  struct {
    void* to;
    const void* from;
    uint64_t group;
  } queue[kCapacity];
  unsigned issued, done;
  uint64_t groups;
};
Copies& copies();

// The products of 9.0: see warpgroups.cpp.
struct Operand {
  uint64_t descriptor;
  bool is_transposed;
};
struct Product {
  float* sums;
  int width;
  bool is_half;  // Or else bfloat16.
  Operand left, right;
};
uint32_t shared_address(const void* pointer);
void start_warpgroups(int threads, size_t shared_bytes);  // Before a block,
void check_warpgroups(int threads);                       // and at each of its barriers.
void copy_starts(const void* to);
void copy_arrives(const void* to);
void show_copies();
void begin_products();
void start_product(const Product& product);
void commit_products();
void wait_for_products(int in_flight);

[[noreturn]] void fail(const char* message);

}  // namespace emulator
