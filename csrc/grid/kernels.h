// The gridding kernels. Every output is written in full. T is any float type, and "wide" is
// float64 for float64 and float32 for the rest.
//
// Three kernels scatter points onto a grid. CUDA does that with atomics, unless it is given `keys`
// and `order`: the result of the matching *_keys kernel after a stable sort along each cloud, and
// that sort's indices. Each vertex then sums its points in a fixed order, as the CPU always does.
// Atomics on float32 need the scratch `crowds` float64: see Crowds in lattice_cuda.h.
#pragma once

#include "common/array.h"

namespace gridkit {

// points [B, N, 3] T; keys [B, N] int64.
GK_KERNEL(gridding_keys, In points, int scale, Out keys);
// grid [B, S, S, S] wide. rejected [1] int64, optional: the first point out of range, or -1.
GK_KERNEL(gridding_forward, In points, In keys, In order, Out crowds, Out grid, Out rejected);
GK_KERNEL(gridding_backward, In points, In grad_grid, Out grad_points);

// grid [B, S, S, S] T; points [B, S^3, 3] T.
GK_KERNEL(reverse_forward, In grid, Out points);
GK_KERNEL(reverse_backward, In grid, In grad_points, Out grad_grid);

// points [B, N, 3] float32 or float64; features [B, C, S, S, S] T; samples [B, N, (2n)^3, C] T.
GK_KERNEL(sampling_keys, In points, int scale, int neighborhood, Out keys);
GK_KERNEL(sampling_forward, In points, In features, int neighborhood, Out samples);
// grad_features is wide.
GK_KERNEL(sampling_backward, In points, In grad_samples, int neighborhood, In keys, In order,
          Out crowds, Out grad_features);

// points [B, N, 3] wide; values [B, N, C] T; grid [B, C, D, H, W] wide.
GK_KERNEL(splat_keys, In points, int depth, int height, int width, bool align_corners, Out keys);
GK_KERNEL(splat_forward, In points, In values, bool align_corners, In keys, In order, Out crowds,
          Out grid);
// grad_grid and grad_values are T; grad_points is wide.
GK_KERNEL(splat_backward, In points, In values, bool align_corners, In grad_grid, Out grad_points,
          Out grad_values);

// a [B, N, 3] and b [B, M, 3] wide. nearest [B, N + M] int64 is each point's nearest in the other
// cloud, the first among equals, with b's points numbered after a's. there [B, N] and back [B, M]
// are the squared distances. A GPU compares all pairs unless it is told to go `by_trees`. The CPU
// chooses by itself.
GK_KERNEL(nearest_points, In a, In b, bool by_trees, Out nearest, Out there, Out back);

// positions [B, N, 3] wide, in cells. The first `predicted` of each cloud are compared with the
// rest.
GK_KERNEL(cell_keys, In positions, Out keys);
// sums [B, N] add up to the absolute differences, and slopes [B, N, 3] are that total's gradient.
GK_KERNEL(cell_differences, In positions, int64_t predicted, In keys, In order, Out sums,
          Out slopes);

}  // namespace gridkit
