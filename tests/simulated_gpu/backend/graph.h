// A CUDA graph: work that is recorded once, and done again on the same addresses.
//
// A GPU does no work during capture. Here it has to run, as torch learns each result's shape that
// way, so its effects are undone when the capture ends.
#pragma once

#include <c10/core/Storage.h>

#include <functional>

#include "memory.h"

namespace simulated {

class Graph {
 public:
  void begin() {
    TORCH_CHECK(steps_.empty(), "This CUDAGraph instance already owns a captured graph.");
    Memory::get().allocate_into(&pool_);
  }

  void add(std::function<void()> step) { steps_.push_back(std::move(step)); }

  void before_write(const c10::Storage& storage) {
    const char* bytes = static_cast<const char*>(storage.data());
    overwritten_.emplace_back(storage, std::vector<char>(bytes, bytes + storage.nbytes()));
  }

  void end() {
    Memory::get().allocate_into(nullptr);
    for (; !overwritten_.empty(); overwritten_.pop_back()) {
      const auto& [storage, bytes] = overwritten_.back();
      const size_t count = std::min(bytes.size(), storage.nbytes());
      std::copy_n(bytes.data(), count, static_cast<char*>(storage.mutable_data()));
    }
    for (const auto& block : pool_) poison(block->host.get(), block->bytes);
  }

  void replay() const {
    for (const auto& step : steps_) step();
  }

 private:
  std::vector<std::function<void()>> steps_;
  std::vector<std::pair<c10::Storage, std::vector<char>>> overwritten_;
  Memory::Pool pool_;
};

}  // namespace simulated
