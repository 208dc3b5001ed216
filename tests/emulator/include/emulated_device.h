// The twins of what only nvcc can compile in csrc/common/device.h.
#pragma once

#include <cstring>

#include "common/scalar.h"
#include "emulator.h"

namespace gridkit {

constexpr const char* kDeviceBackend = "emulated";

// A test may choose another GPU at any time.
inline int device_key(int device) { return 1000 * device + emulator::chosen_architecture(); }

inline int compiled_architecture() { return emulator::architecture(); }

template <class... Params, class... Args>
void start_kernel(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes,
                  cudaStream_t stream, const Args&... args) {
  static_assert((std::is_trivially_copyable_v<Params> && ...), "arguments are copied as bytes");
  static_assert((sizeof(Params) + ... + 0) <= 4096, "a launch takes 4 KiB of arguments");
  const auto call = [&] { kernel(args...); };
  const auto body = [](const void* closure) { (*static_cast<decltype(&call)>(closure))(); };
  emulator::submit(
      {grid, block, shared_bytes, stream, body, &call, reinterpret_cast<const void*>(kernel)});
}

template <class T>
T* shared_memory() {
  return static_cast<T*>(emulator::shared_memory());
}

// What every lane of the warp passed to this call.
template <class T>
class Lanes {
 public:
  explicit Lanes(const T& mine) {
    static_assert(sizeof(T) <= sizeof(emulator::Offer));
    emulator::Offer offer{};
    memcpy(&offer, &mine, sizeof mine);
    offers_ = emulator::exchange(offer);
  }

  T operator[](int lane) const {
    T value;
    memcpy(&value, offers_ + lane, sizeof value);
    return value;
  }

 private:
  const emulator::Offer* offers_;
};

inline uint32_t known_uniform(uint32_t value) {
  if (Lanes<uint32_t>(value)[0] != value) emulator::fail("a uniform value differs between lanes");
  return value;
}

template <class T>
T shuffle_xor(T value, int lanes) {
  return Lanes<T>(value)[emulator::lane() ^ lanes];
}

inline uint32_t ballot(bool vote) {
  const Lanes<bool> votes(vote);
  uint32_t bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= uint32_t(votes[lane]) << lane;
  return bits;
}

inline void device_fence() { emulator::fence(); }

// Relaxed, as CUDA's are: an atomic orders no other access.
template <class T, class Change>
T atomic_update(T* at, Change change) {
  emulator::settle(at);
  T seen, wanted;
  __atomic_load(at, &seen, __ATOMIC_RELAXED);
  do {
    emulator::maybe_yield();
    wanted = change(seen);
  } while (
      !__atomic_compare_exchange(at, &seen, &wanted, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return seen;
}

template <class T>
void atomic_add(T* to, T value) {
  const auto apply = [](void* at, double late) { *static_cast<T*>(at) += T(late); };
  if (emulator::defer({to, double(value), apply})) return;
  atomic_update(to, [=](T seen) { return seen + value; });
}

inline int32_t atomic_fetch_add(int32_t* to, int32_t value) {
  return atomic_update(to, [=](int32_t seen) { return seen + value; });
}

inline int64_t atomic_compare_swap(int64_t* at, int64_t expected, int64_t value) {
  return atomic_update(at, [=](int64_t seen) { return seen == expected ? value : seen; });
}

inline void atomic_min_index(int64_t* to, int64_t index) {
  atomic_update(to, [=](int64_t seen) { return int64_t(smaller<uint64_t>(seen, index)); });
}

}  // namespace gridkit
