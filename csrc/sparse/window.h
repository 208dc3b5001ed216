// The offsets and the stride with which a layer reads its input.
#pragma once

#include "sparse/hash.h"
#include "sparse/map.h"

namespace gridkit {

// fine = coarse * stride + offsets[k]
struct Window {
  const int32_t* offsets;  // In the host's memory, until a GPU's kernel points it at a copy.
  int32_t stride[kMaxWidth - 1] = {};
  int8_t shift[kMaxWidth - 1] = {};  // Of a stride that is a power of two, and otherwise -1.
  int count, axes;

  Window(Ints offsets, Ints stride, int axes) : offsets(offsets.data()), axes(axes) {
    require(axes > 0 && int(stride.size()) == axes && offsets.size() % axes == 0,
            "offsets and a stride with D axes for coordinates [N, 1 + D]");
    require(within<int64_t>(offsets.size() / axes, 1, kMaxOffsets), "1 to 2^30 offsets");
    count = int(offsets.size() / axes);
    for (int axis = 0; axis < axes; ++axis) {
      require(stride[axis] > 0, "a stride above 0 for each axis");
      this->stride[axis] = stride[axis];
      shift[axis] = stride[axis] & (stride[axis] - 1) ? -1 : __builtin_ctz(stride[axis]);
    }
  }

  GK_SHARED_FN Cell scaled(Cell cell) const {
    for (int axis = 0; axis < kMaxWidth - 1; ++axis) {
      if (axis < axes) cell.at[axis + 1] *= stride[axis];
    }
    return cell;
  }

  GK_SHARED_FN Cell shifted(Cell cell, int k) const {
    for (int axis = 0; axis < kMaxWidth - 1; ++axis) {
      if (axis < axes) cell.at[axis + 1] += offsets[int64_t(k) * axes + axis];
    }
    return cell;
  }
};

}  // namespace gridkit
