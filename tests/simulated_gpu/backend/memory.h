// Device memory and pinned memory. Both are the host's, with a record of whose each block is.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "devices.h"

namespace simulated {

struct Block {
  c10::DataPtr host;
  size_t bytes;
  Device device;                          // The CPU, for pinned memory.
  std::set<c10::StreamId> kept_for = {};  // The streams given to record_stream.
};

// NaN in float16, and absurdly large in the other dtypes. Large blocks keep their pages untouched.
inline void poison(void* address, size_t bytes) {
  if (bytes > 0 && bytes <= size_t(1) << 26) memset(address, 0x7f, bytes);
}

class Memory {
 public:
  struct Usage {
    size_t held = 0, peak = 0;
  };
  using Pool = std::vector<std::shared_ptr<Block>>;

  // Turns an allocation of the host into one of `device`, without a copy.
  c10::DataPtr adopt(c10::DataPtr host, size_t bytes, Device device) {
    if (bytes == 0) return c10::DataPtr(nullptr, device);
    void* address = host.get();
    auto block = std::make_shared<Block>(Block{std::move(host), bytes, device});
    const std::lock_guard lock(mutex_);
    // A block that a graph's pool freed is still listed, and would hide the part of this one that
    // lies after its address.
    blocks_.erase(blocks_.lower_bound(address),
                  blocks_.lower_bound(static_cast<char*>(address) + bytes));
    blocks_[address] = block;
    Usage& used = usage_[device];
    used.held += bytes;
    used.peak = std::max(used.peak, used.held);
    if (pool_ != nullptr && device.is_cuda()) pool_->push_back(block);
    return {address, new std::shared_ptr<Block>(block), release, device};
  }

  // The block that holds this address, or null for ordinary host memory.
  std::shared_ptr<Block> find(const void* address) {
    const std::lock_guard lock(mutex_);
    auto after = blocks_.upper_bound(address);
    if (after == blocks_.begin()) return nullptr;
    const auto block = std::prev(after)->second.lock();
    const bool inside = block && address < static_cast<char*>(block->host.get()) + block->bytes;
    return inside ? block : nullptr;
  }

  // While a graph is captured, its pool shares the ownership of each new block.
  void allocate_into(Pool* pool) {
    const std::lock_guard lock(mutex_);
    pool_ = pool;
  }

  Usage usage(Device device) {
    const std::lock_guard lock(mutex_);
    return usage_[device];
  }

  void reset_peak(Device device) {
    const std::lock_guard lock(mutex_);
    usage_[device].peak = usage_[device].held;
  }

  // Never destroyed, as tensors outlive static objects.
  static Memory& get() {
    static auto* memory = new Memory;
    return *memory;
  }

 private:
  static void release(void* context) {
    const std::unique_ptr<std::shared_ptr<Block>> owner(
        static_cast<std::shared_ptr<Block>*>(context));
    const Block& block = **owner;
    const std::lock_guard lock(get().mutex_);
    get().usage_[block.device].held -= block.bytes;
    if (owner->use_count() == 1) get().blocks_.erase(block.host.get());
  }

  std::mutex mutex_;
  std::map<const void*, std::weak_ptr<Block>> blocks_;
  std::unordered_map<Device, Usage> usage_;
  Pool* pool_ = nullptr;
};

class Allocator final : public c10::Allocator {
 public:
  explicit Allocator(bool pinned) : pinned_(pinned) {}

  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr host = c10::GetCPUAllocator()->allocate(bytes);
    poison(host.get(), bytes);
    return Memory::get().adopt(std::move(host), bytes, pinned_ ? c10::kCPU : current_gpu());
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  bool pinned_;
};

inline Allocator* const device_allocator = new Allocator(false);
inline Allocator* const pinned_allocator = new Allocator(true);

inline bool is_pinned(const void* address) {
  const auto block = Memory::get().find(address);
  return block && block->device.is_cpu();
}

}  // namespace simulated
