// Runs the threads of a launch as fibers on one OS thread. Each warp runs as far as it can before
// the next one starts, which is the order that a missing barrier is least likely to survive.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "fiber.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr int kWarpSize = 32, kMaxThreads = 1024;

enum class State { ready, at_exchange, at_barrier, done };

struct Thread {
  Fiber fiber;
  State state;
  dim3 index;
  int number;
  unsigned exchanges, barriers;
  Copies copies;
  std::vector<Add> deferred;
};

// Even and odd blocks run on two pools that TSan sees no order between, so that it finds races
// between blocks. Keys alternate, or a fast thread's next release would reach a slow one's acquire.
struct Pool {
  Thread threads[kMaxThreads];
  Offer offers[2][kMaxThreads];
  unsigned char* shared;
  unsigned blocks;
  uint64_t block_keys[2], barrier_keys[2];
};

Pool pools[2];
Pool* pool;
Thread* current;
Fiber scheduler;
const Launch* running;
uint64_t start_key, end_key, fence_key, random_state;
bool late_adds;
std::vector<Add> left_behind;  // What threads that have returned had deferred.

void apply_all(std::vector<Add>& adds) {
  for (const Add& add : adds) add.apply(add.to, add.value);
  adds.clear();
}

uint32_t random_bits() {
  random_state = random_state * 6364136223846793005u + 1442695040888963407u;
  return random_state >> 33;
}

void suspend(State state) {
  current->state = state;
  current->fiber.switch_to(scheduler);
}

[[noreturn]] void thread_main() {
  current->fiber.arrived(scheduler);
  for (;;) {
    acquire(&start_key);
    acquire(&pool->block_keys[pool->blocks % 2]);
    running->body(running->closure);
    current->copies.done = current->copies.issued;
    release(&pool->block_keys[(pool->blocks + 1) % 2]);
    release(&end_key);
    suspend(State::done);
  }
}

int count(const Thread* begin, const Thread* end, State state) {
  return int(std::count_if(begin, end, [=](const Thread& t) { return t.state == state; }));
}

void wake(Thread* begin, Thread* end) {
  for (Thread* thread = begin; thread < end; ++thread) thread->state = State::ready;
}

void run_warp(Thread* begin, Thread* end) {
  for (;;) {
    for (current = begin; current < end; ++current) {
      if (current->state != State::ready) continue;
      threadIdx = current->index;
      scheduler.switch_to(current->fiber);
    }
    if (count(begin, end, State::ready) > 0) continue;
    const int waiting = count(begin, end, State::at_exchange);
    if (waiting == 0) return;
    if (waiting != kWarpSize) fail("some lanes of a warp did not reach a warp operation");
    wake(begin, end);
  }
}

void run_block(int threads, bool backwards) {
  // Volatile, or the loop becomes a memset, which TSan would see as a write by the scheduler.
  volatile unsigned char* shared = pool->shared;
  for (size_t at = 0; at < running->shared_bytes; ++at) shared[at] = 0xff;
  Thread *begin = pool->threads, *end = begin + threads;
  for (Thread* thread = begin; thread < end; ++thread) thread->exchanges = thread->barriers = 0;
  start_warpgroups(threads, running->shared_bytes);
  const int warps = (threads + kWarpSize - 1) / kWarpSize;
  for (int finished = 0; finished < threads;) {
    wake(begin, end);
    for (int step = 0; step < warps; ++step) {
      Thread* first = begin + (backwards ? warps - 1 - step : step) * kWarpSize;
      run_warp(first, std::min(first + kWarpSize, end));
    }
    check_warpgroups(threads);
    finished = count(begin, end, State::done);
    if (finished > 0 && finished < threads) fail("some threads of a block did not reach a barrier");
  }
  for (Thread* thread = begin; thread < end; ++thread) {
    left_behind.insert(left_behind.end(), thread->deferred.begin(), thread->deferred.end());
    thread->deferred.clear();
  }
  ++pool->blocks;
}

dim3 unravel(uint64_t number, dim3 shape) {
  return dim3(number % shape.x, number / shape.x % shape.y, number / shape.x / shape.y);
}

void prepare(Pool& fresh, int threads) {
  // Of the exact size, so that ASan sees an overrun.
  if (posix_memalign(reinterpret_cast<void**>(&fresh.shared), 128, running->shared_bytes) != 0) {
    fail("no memory for a block's shared memory");
  }
  for (int number = 0; number < threads; ++number) {
    Thread& thread = fresh.threads[number];
    if (!thread.fiber.created()) thread.fiber.create(thread_main);
    thread.number = number;
    thread.index = unravel(number, blockDim);
  }
}

}  // namespace

void run(const Launch& launch, Schedule schedule) {
  const uint64_t seed = schedule.seed;
  running = &launch, random_state = seed, late_adds = schedule.late_adds;
  gridDim = launch.grid, blockDim = launch.block;
  const int threads = blockDim.x * blockDim.y * blockDim.z;
  const uint64_t blocks = uint64_t(gridDim.x) * gridDim.y * gridDim.z;
  scheduler.adopt();
  for (Pool& each : pools) prepare(each, threads);
  release(&start_key);
  for (uint64_t step = 0; step < blocks; ++step) {
    blockIdx = unravel(seed % 2 ? blocks - 1 - step : step, gridDim);
    pool = &pools[step % 2];
    run_block(threads, seed % 2);
  }
  acquire(&end_key);
  apply_all(left_behind);
  for (Pool& each : pools) free(each.shared);
}

void* shared_memory() { return pool->shared; }

Copies& copies() { return current->copies; }

int thread_number() { return current->number; }

int lane() { return current->number % kWarpSize; }

void fence() { acquire(&fence_key), release(&fence_key); }

void maybe_yield() {
  if (random_bits() % 4 == 0) suspend(State::ready);
}

bool defer(const Add& add) {
  if (late_adds) current->deferred.push_back(add);
  return late_adds;
}

void settle(const void* address) {
  if (!late_adds) return;
  std::vector<Add> others;
  for (const Add& add : current->deferred) {
    add.to == address ? add.apply(add.to, add.value) : others.push_back(add);
  }
  current->deferred.swap(others);
}

const Offer* exchange(const Offer& mine) {
  Offer* offers = pool->offers[current->exchanges++ % 2];
  offers[current->number] = mine;
  suspend(State::at_exchange);
  return offers + current->number - lane();
}

void fail(const char* message) {
  fprintf(stderr, "emulator: %s (block %u, %u, %u)\n", message, blockIdx.x, blockIdx.y, blockIdx.z);
  abort();
}

}  // namespace emulator

void __syncthreads() {
  using namespace emulator;
  apply_all(current->deferred);
  void* key = &pool->barrier_keys[current->barriers++ % 2];
  release(key);
  suspend(State::at_barrier);
  acquire(key);
}
