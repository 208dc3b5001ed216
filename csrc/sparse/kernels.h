// The sparse kernels. Every output is written in full, and no result depends on timing.
//
// Coordinates are int32 [N, 1 + D], batch index first. A map is `table` [K, M] and `order` [M],
// both int32: output row order[m] reads input row table[k][m] at offset k, or nothing if that is
// -1. `slots` is int64 scratch for a hash table, a power of two and at least twice the rows.
// `rejected` [1] int64 is the first row whose result is out of range, or -1.
// For indices that are out of range, see "Bounds" in docs/kernels.md.
#pragma once

#include "common/array.h"

namespace gridkit {

// points [N, D] T; sizes [D] wide; batch [N] int64, optional.
GK_KERNEL(quantize, In points, In sizes, In batch, Out coords, Out rejected);
// The sites [K * N, 1 + D] that each offset leads to from each row, by a Rule of sites.h. Those
// that do not exist, or lie outside the optional shape [D], get a batch index of -1. With the
// optional `marks` and their running sum `ends` they are left out, and rows of -1 fill any room
// that is left. The optional `places` [N, 2] is for rows that reach one site at most: where that is
// in `sites`, and the row's position in its window, or -1 twice. `rejected` is optional.
GK_KERNEL(reach_sites, In coords, In offsets, In stride, In shape, int rule, In marks, In ends,
          Out sites, Out places, Out rejected);
// marks [K * ceil(N / 32), 2]: a bit for each of 32 rows whose site exists, and their count.
GK_KERNEL(mark_reached, In coords, In offsets, In stride, In shape, int rule, Out marks);
// coords int32 or int64; low and high [1 + D] int32, both included.
GK_KERNEL(first_outside, In coords, In low, In high, Out rejected);
// first [N] int32: the lowest row with the same coordinates, or -1 for a negative batch index.
// is_first [N] int32: 1 where that is the row itself, and else 0.
GK_KERNEL(first_rows, In coords, Out slots, Out first, Out is_first);
// Lists the distinct `sites` in order of first appearance, given `ends`, the running sum of
// is_first. The rest is optional: `firsts` int64 is each site's first row, and `rows` [N] int64
// each row's site or -1. `parents` is the `places` of reach_sites, with each place's site in its
// stead.
GK_KERNEL(number_sites, In coords, In first, In ends, In places, Out sites, Out firsts, Out rows,
          Out parents);
// table[k][m] is the row of `fine` at coarse[m] * stride + offsets[k]. If both are the same sites,
// the optional mirror [K] names the opposite of each offset, and halves the searches.
GK_KERNEL(neighbor_table, In fine, In coarse, In offsets, In stride, In mirror, Out slots,
          Out table);
// The table [K, coarse_rows] of each parent's rows, or `upwards` its inverse [K, N], from the
// `parents` [N, 2] of number_sites. The optional offset_of [K] is the offset at each position.
GK_KERNEL(parent_table, In parents, In offset_of, int64_t coarse_rows, bool upwards, Out table);
// inverse [K, N]: the output row that reads each input row at each offset, or -1.
GK_KERNEL(invert_table, In table, In order, Out inverse);
// keys [M] int64, or int32 for K < 32: sorted by these, neighbouring columns have nearly the same
// offsets.
GK_KERNEL(column_keys, In table, Out keys);
// These two pack a map for the CPU: see "Packed maps" in docs/kernels.md. marks [K * ceil(M / 32),
// 2] holds the bits of each 32 columns and their count, and `ends` the running sum of the counts.
GK_KERNEL(mark_present, In table, Out marks);
GK_KERNEL(pack_entries, In table, In marks, In ends, Out packed);
// work [M / 128] int32: what each whole tile of the sorted keys costs a GPU.
GK_KERNEL(tile_work, In keys, Out work);
// The map whose columns are the table's in the order of `columns` [M] int64, and whose whole tiles
// are then put in the order of the optional `tiles` [M / 128] int64.
GK_KERNEL(reorder_columns, In table, In columns, In tiles, Out ordered, Out order);

// features [N, Cin] T; weight [K, Cin / groups, Cout] T; bias [Cout] T, optional; out [M, Cout] T.
// The weight alone need not be contiguous: see WeightStrides in conv.h. A depthwise one must be.
// Only a GPU reads `tile` and the optional scratch, which gridkit/sparse/_ops/conv_plans.py plans.
GK_KERNEL(conv_forward, In features, In weight, int64_t offset_stride, int64_t depth_stride,
          int64_t column_stride, In bias, In table, In order, bool allow_tf32, int tile,
          Out padded_features, Out padded_weight, Out partials, Out out);
// out [K, Cin / groups, Cout] T. The CPU needs the scratch `partials` [S * K, Cin / groups, Cout]
// wide to sum S runs of columns apart, or if T is not wide. The other scratch is for a GPU.
GK_KERNEL(conv_weight_gradient, In features, In grad_out, In table, In order, bool allow_tf32,
          int tile, Out padded_features, Out padded_gradients, Out counts, Out partials, Out out);

// An empty window or segment gives 0. winners [M, C] int32 is the first input row that holds each
// maximum, or -1.
GK_KERNEL(pool_sum, In features, In table, In order, Out out);
GK_KERNEL(pool_max, In features, In table, In order, Out out, Out winners);
// The map is the inverse of the pooling's.
GK_KERNEL(pool_max_backward, In grad_out, In winners, In table, In order, Out grad_features);

// Cuts entries that are in the order of their `targets` [E] into segments, one for each target from
// 0 to V - 1, and also at every multiple of `piece`. cuts [V + 1 + ceil(E / piece)] int64 is where
// each piece starts, and starts [V + 1] int64 each segment's first piece. The CPU alone takes
// `entries` [E] int64. The targets may then be in any order, and it gets their stable sorting.
GK_KERNEL(cut_segments, In targets, int64_t piece, Out entries, Out cuts, Out starts);
// Segment v is rows[starts[v] .. starts[v + 1]), both int64, less the entries of -1. Without `rows`
// it is those rows of `values` themselves. `weights` is optional, with one for each entry. It is
// wide. The sum is taken in the dtype of `out`, which is wide or float64.
GK_KERNEL(segment_sum, In values, In rows, In weights, In starts, Out out);
// Adds the rows starts[v] to starts[v + 1] of `sums` in float64, and divides by the optional
// divisors [V] int64. `sums` is float64 or has the dtype of `out`, which is wide.
GK_KERNEL(add_pieces, In sums, In starts, In divisors, Out out);
GK_KERNEL(segment_max, In values, In rows, In starts, Out out, Out winners);

// Batch normalisation of features [N, C] T. All that has one value for each channel is [C] wide.
// `partials` is wide scratch: [ceil(N / 256), 3, C] here, and [ceil(N / 256), 2, C] for the sums.
GK_KERNEL(batch_statistics, In features, Out partials, Out mean, Out variance);
// out = (features - mean) * scale + bias, and then a ReLU if asked for.
GK_KERNEL(batch_norm, In features, In mean, In scale, In bias, bool relu, Out out);
// With g the gradient before the ReLU, sums [2, C] wide has those of g and g * (features - mean).
GK_KERNEL(batch_norm_sums, In grad_out, In features, In mean, In scale, In bias, bool relu,
          Out partials, Out sums);
// grad_features = (g - level - (features - mean) * slope) * scale.
GK_KERNEL(batch_norm_backward, In grad_out, In features, In mean, In scale, In bias, bool relu,
          In level, In slope, Out grad_features);

// The gradients of a layer normalisation, with all arrays wide. `mean` and `scale` [N, 1] are each
// row's mean and inverse deviation. sums [2, C] has the gradients of the bias and of the weight.
GK_KERNEL(layer_norm_backward, In grad_out, In features, In mean, In scale, In weight, Out partials,
          Out sums, Out grad_features);

}  // namespace gridkit
