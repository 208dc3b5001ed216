// Sorting inside a kernel. On a GPU it is CUB's.
#pragma once

#include "common/workspace.h"

namespace gridkit {

// Pairs of a key and a value. Write them, sort, and then ask for their addresses again.
class Sorting {
 public:
  // Only the lowest `bits` of a key may be set.
  void reserve(const Context& context, Workspace& workspace, int32_t count, int bits) {
    count_ = count, bits_ = bits;
    if (count == 0) return;
    for (int half : {0, 1}) workspace.reserve(keys_[half], count);
    for (int half : {0, 1}) workspace.reserve(values_[half], count);
    scratch_bytes_ = scratch_bytes(context);
    workspace.reserve(scratch_, scratch_bytes_);
  }

  uint64_t* keys() const { return keys_[current_]; }
  int32_t* values() const { return values_[current_]; }

  // From the largest key down. Equal keys keep their order.
  void sort(const Context& context);

 private:
  size_t scratch_bytes(const Context& context);

  uint64_t* keys_[2] = {};
  int32_t* values_[2] = {};
  uint8_t* scratch_ = nullptr;
  size_t scratch_bytes_ = 0;
  int32_t count_ = 0;
  int bits_ = 0, current_ = 0;
};

}  // namespace gridkit
