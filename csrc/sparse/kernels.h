// The sparse kernels. Every output is written in full, and no result depends on timing.
//
// Coordinates are int32 [N, 1 + D], batch index first. A map is `table` [K, M] and `order` [M],
// both int32: output row order[m] reads input row table[k][m] at offset k, or nothing if that is
// -1. A row with a negative batch index stands for no site.
// A `verdict` [2] int64 is what the host must read back. A row in it is the first such one, or -1.
// For indices that are out of range, see "Bounds" in docs/kernels.md.
#pragma once

#include "common/array.h"

namespace gridkit {

// points [N, D] T, and a size for each axis; batch [N] int64, optional. The verdict has the row
// that is out of range, and the row that is more than `limit` cells from the origin or beyond the
// `last_item`.
GK_KERNEL(quantize, In points, Reals sizes, In batch, int last_item, int limit, Out coords,
          Out verdict);
// coords int32 or int64; low and high have a bound for each column, and both are included. `copy`
// is int32, and optional unless the rows should be `distinct`. The verdict has the row that is
// outside, and the row that repeats an earlier one.
GK_KERNEL(check_sites, In coords, Ints low, Ints high, bool distinct, Out copy, Out verdict);
// The distinct sites that the rows lead to by a Rule of sites.h, within the shape if that is not
// empty. A row reaches at most `each`. They are listed as they are first reached, as far as `sites`
// has room. Its other rows are set to -1 if it `clears`, and are otherwise left alone. The verdict
// has the row that leads out of range, and the number of sites. The rest is optional:
// `parents` [N, 2] is each row's site and its position in that one's window, or -1 twice; `rows`
// [N] int64 is each row's site or -1, and `firsts` int64 each site's first row.
GK_KERNEL(find_sites, In coords, Ints offsets, Ints stride, Ints shape, int rule, int64_t each,
          bool clears, Out sites, Out parents, Out rows, Out firsts, Out verdict);

// Each of these three makes a map. If it `sorts`, its columns are in the order that suits a GPU.
// Otherwise they are in the order of the rows, and `order` is optional.
//
// table[k][m] is the row of `fine` at coarse[m] * stride + offsets[k]. If both are the same sites,
// the optional mirror names the opposite of each offset, and halves the searches.
GK_KERNEL(neighbor_map, In fine, In coarse, Ints offsets, Ints stride, Ints mirror, bool sorts,
          Out table, Out order);
// The table [K, coarse_rows] of each parent's rows, or `upwards` its inverse [K, N], from the
// `parents` of find_sites. offset_of has the offset at each position.
GK_KERNEL(parent_map, In parents, Ints offset_of, int64_t coarse_rows, bool upwards, bool sorts,
          Out table, Out order);
// table [K, N]: the given map's output row that reads each input row at each offset, or -1.
GK_KERNEL(inverse_map, In given_table, In given_order, bool sorts, Out table, Out order);
// These two pack a map for the CPU: see "Packed maps" in docs/kernels.md. marks [K * ceil(M / 32),
// 2] holds the bits of each 32 columns and their count, and `ends` the running sum of the counts.
GK_KERNEL(mark_present, In table, Out marks);
GK_KERNEL(pack_entries, In table, In marks, In ends, Out packed);

// features [N, Cin] T; weight [K, Cin / groups, Cout] T; bias [Cout] T, optional; out [M, Cout] T.
// The weight alone need not be contiguous: see WeightStrides in conv.h. A depthwise one must be.
// The arguments from `mean` to `relu` are a Tail of norm.h, which a depthwise layer cannot have.
// Only a GPU reads the plan, a ForwardPlan of conv.h.
GK_KERNEL(conv_forward, In features, In weight, Ints strides, In bias, In table, In order, In mean,
          In variance, In gain, In shift, double eps, In residual, bool relu, Ints plan, Out out);
// pairs int32 lists the entries of a plain map that exist: see PairLists in pairs.h.
GK_KERNEL(list_pairs, In table, In order, Out pairs);
// out [K, Cin / groups, Cout] is T or wide. The plan is a GradientPlan of conv.h. The CPU reads the
// map, and a GPU its pairs.
GK_KERNEL(conv_weight_gradient, In features, In grad_out, In table, In order, In pairs, Ints plan,
          Out out);

// An empty window or segment gives 0. winners [M, C] int32 is the first input row that holds each
// maximum, or -1.
GK_KERNEL(pool_sum, In features, In table, In order, Out out);
GK_KERNEL(pool_max, In features, In table, In order, Out out, Out winners);
// The map is the inverse of the pooling's.
GK_KERNEL(pool_max_backward, In grad_out, In winners, In table, In order, Out grad_features);

// In these, an entry reads the row of `values` that its int64 source names, times its optional wide
// weight. One whose source or target is out of range is skipped. `out` is T or wide.
//
// Each output row adds the next `each` entries. The optional divisors [N] int64 are for the first's
// row.
GK_KERNEL(gather_rows, In values, In sources, int64_t each, In weights, In divisors, Out out);
// Each output row adds the entries whose int64 target it is, in float64. Without sources, each row
// has `each` entries in turn, and without targets all go to row 0. If `sizes` [V] int64 is given,
// the sums are divided by their entries or by 1, and it gets those numbers.
GK_KERNEL(sum_rows, In values, In sources, int64_t each, In targets, In weights, Out sizes,
          Out out);
GK_KERNEL(max_rows, In values, In targets, Out out, Out winners);
// entries [E] int32 and starts [V + 2] int64: the Grouping of grouping.h.
GK_KERNEL(group_rows, In targets, Out entries, Out starts);

// For positions [N, D] wide, and the table [2^D, N] of the sites at the corners of their cells: the
// same as rows [N, 2^D] int64, and their trilinear weights. Those of a position may be made to sum
// to 1.
GK_KERNEL(corner_weights, In positions, In table, bool normalizes, Out rows, Out weights);

// Batch normalisation of features [N, C] T, with the Tail of norm.h. statistics [2, C] wide gets
// the mean and the biased variance that were used. `from_batch`, these are the features' own, and
// they update the optional running `mean` and `variance` and the count of `batches`, an int64. A
// negative momentum makes those the mean over all batches.
//
// Each `group` of neighbouring channels shares its statistics. With the `entries` and `starts` of
// group_rows, each of the V + 1 segments has its own, and they are [2, (V + 1) * C].
GK_KERNEL(batch_norm, In features, In entries, In starts, int64_t group, Out mean, Out variance,
          In gain, In shift, double eps, In residual, bool relu, bool from_batch, Out batches,
          double momentum, Out statistics, Out out);
// The gradients of the residual, the gain and the shift are optional, and have their dtypes.
GK_KERNEL(batch_norm_backward, In grad_out, In features, In entries, In starts, int64_t group,
          In statistics, In gain, In shift, double eps, In residual, bool relu, bool from_batch,
          Out grad_features, Out grad_residual, Out grad_gain, Out grad_shift);

// The gradients of a layer normalisation, with all arrays wide. `mean` and `scale` [N, 1] are each
// row's mean and inverse deviation. sums [2, C] has the gradients of the bias and of the weight.
GK_KERNEL(layer_norm_backward, In grad_out, In features, In mean, In scale, In weight, Out sums,
          Out grad_features);

}  // namespace gridkit
