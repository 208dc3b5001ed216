// A kernel's scratch memory, which it gets from Python in one piece.
#pragma once

#include <cstring>
#include <vector>

#include "common/array.h"

namespace gridkit {

// First reserve the parts, and then allocate. The memory outlives this object: it is the kernel's.
class Workspace {
 public:
  // `allocate` will set `address`, which stays null for no elements.
  template <class T>
  void reserve(T*& address, int64_t count) {
    require(within<int64_t>(count, 0, int64_t(1) << 52), "sizes whose workspace could exist");
    address = nullptr;
    if (count > 0) parts_.push_back({&address, count * int64_t(sizeof(T))});
  }

  // Returns all of it, as bytes.
  __attribute__((noinline)) Array allocate(const Context& context) {
#ifdef __SANITIZE_ADDRESS__
    // Apart, so that an overrun of one part into the next is seen.
    for (const Part& part : parts_) part.set(context.allocator->allocate(part.bytes));
    return {};
#else
    int64_t total = 0;
    for (const Part& part : parts_) total += part.room();
    char* const first =
        total > 0 ? static_cast<char*>(context.allocator->allocate(total)) : nullptr;
    char* next = first;
    for (const Part& part : parts_) part.set(next), next += part.room();
    return {first, DType::uint8, 1, {total}};
#endif
  }

 private:
  struct Part {
    void* variable;
    int64_t bytes;

    int64_t room() const { return ceil_div(bytes, 128) * 128; }
    void set(void* address) const { memcpy(variable, &address, sizeof address); }
  };

  std::vector<Part> parts_;
};

}  // namespace gridkit
