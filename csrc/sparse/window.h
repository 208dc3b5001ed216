// The offsets and the stride with which a layer reads its input.
#pragma once

#include "sparse/hash.h"
#include "sparse/map.h"

namespace gridkit {

// fine = coarse * stride + offsets[k]
struct Window {
  const int32_t *offsets, *stride;
  int count, axes;

  Window(In offsets, In stride, int axes)
      : offsets(offsets.data<int32_t>()),
        stride(stride.data<int32_t>()),
        count(int(offsets.shape[0])),
        axes(axes) {
    require(offsets.has_shape({kAny, axes}) && stride.has_shape({axes}),
            "offsets [K, D] and a stride [D] for coordinates [N, 1 + D]");
    require(within<int64_t>(offsets.shape[0], 1, kMaxOffsets), "1 to 2^30 offsets");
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
