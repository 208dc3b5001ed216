// Sparse convolution on CUDA, as an implicit matrix product. A block keeps a tile of 128 output
// rows in registers while it walks over the offsets that any of them has. See "The CUDA
// convolution" in docs/kernels.md.
#include <algorithm>

#include "sparse/conv_block.h"
#include "sparse/conv_warps.h"
#include "sparse/kernels.h"

namespace gridkit {
namespace {

template <class T, int Width>
__global__ void __launch_bounds__(kTileThreads, 2) tensor_forward_kernel(const Forward<T> job) {
  if (has_tensor_cores<T>()) {
    compute_tile<T, Width, TensorWarp<T, Width>>(job, job.weight.transposed);
  } else {
    compute_tile<T, Width, PlainWarp<T, Width>>(job, job.weight.transposed);
  }
}

// Compiled for each direction of the weights, which saves moving them between registers.
template <class T, int Width, bool Transposed>
__global__ void __launch_bounds__(kTileThreads, 2) plain_forward_kernel(const Forward<T> job) {
  compute_tile<T, Width, PlainWarp<T, Width>>(job, Transposed);
}

template <int Width, class T>
void start_tensor(const Context& context, const Forward<T>& job) {
  start_tiles<Width, TensorWarp<T, Width>>(context, tensor_forward_kernel<T, Width>, job);
}

template <int Width, class T>
void start_plain(const Context& context, const Forward<T>& job) {
  const auto kernel = job.weight.transposed ? plain_forward_kernel<T, Width, true>
                                            : plain_forward_kernel<T, Width, false>;
  start_tiles<Width, PlainWarp<T, Width>>(context, kernel, job);
}

int power_of_two_from(int width) { return width <= 32 ? 32 : 2 * power_of_two_from(width / 2); }

// The nearest that this type has a kernel for. The plain kernels are limited by their arithmetic,
// and would gain nothing from wider tiles.
template <class T>
int width_for(ForwardPlan plan, bool on_warpgroups) {
  if (on_warpgroups) return larger(plan.width, 64);
  if (sizeof(T) == 2) return smaller(plan.width, 128);
  const int widest = sizeof(T) == 8 ? 32 : plan.allow_tf32 ? 128 : 64;
  return smaller(widest, power_of_two_from(plan.width));
}

template <class T>
void start(const Context& context, const Forward<T>& job, int width, bool allow_tf32) {
  if constexpr (std::is_same_v<T, double>) {
    start_plain<32>(context, job);
  } else {
    if constexpr (std::is_same_v<T, float>) {
      if (!allow_tf32 && width == 32) return start_plain<32>(context, job);
      if (!allow_tf32) return start_plain<64>(context, job);
    } else {
      if (width == 16) return start_tensor<16>(context, job);
      if (width == 48) return start_tensor<48>(context, job);
      if (width == 96) return start_tensor<96>(context, job);
    }
    if (width == 32) return start_tensor<32>(context, job);
    if (width == 64) return start_tensor<64>(context, job);
    start_tensor<128>(context, job);
  }
}

}  // namespace

void conv_forward(const Context& context, In features, In weight, Ints strides, In bias, In table,
                  In order, In mean, In variance, In gain, In shift, double eps, In residual,
                  bool relu, Ints plan, Out out) {
  const Map map(table, order, features.shape[0]);
  const TailArguments tail{mean, variance, gain, shift, eps, residual, relu};
  const Channels channels = checked_channels(features, weight, bias, map, tail, out);
  if (channels.depthwise()) return depthwise_forward(context, features, weight, bias, map, out);
  const ForwardPlan chosen = ForwardPlan::of(plan);
  const int shares = chosen.shares;
  const int64_t shared_rows = chosen.shared_rows;
  constexpr int kWidths[] = {16, 32, 48, 64, 96, 128, 256};
  require(std::count(std::begin(kWidths), std::end(kWidths), chosen.width) == 1,
          "a tile of 16, 32, 48, 64, 96, 128 or 256 channels");
  const bool whole_tiles = shared_rows % kTileRows == 0 && is_index(shared_rows, map.columns);
  require(within(shares, 1, smaller(map.offsets, kMostArrivals)) &&
              (whole_tiles || shared_rows == map.columns),
          "1 to K shares of whole tiles");
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    const Conv<T> op(features, weight, WeightStrides::of(strides), bias, map, Tail<T>(tail, out),
                     out);
    const bool on_warpgroups = chosen.allow_wgmma && has_wgmma<T>(context);
    const int width = width_for<T>(chosen, on_warpgroups);
    const int64_t shared_tiles =
        ceil_div(shared_rows, kTileRows) * channels.groups * ceil_div(channels.out, width);
    T *padded_features, *padded_weight;
    Wide<T>* partials;
    int64_t* arrivals;
    Workspace workspace;
    workspace.reserve(padded_features, ChunkedRows<T>::padding(features, channels.groups));
    workspace.reserve(padded_weight, ChunkedWeight<T>::padding(op));
    workspace.reserve(partials, shared_tiles * shares * kTileRows * power_of_two_from(width));
    workspace.reserve(arrivals, shared_tiles);
    workspace.allocate(context);
    const ChunkedRows<T> rows(context, features, channels.groups, padded_features);
    const ChunkedWeight<T> weights(context, op, padded_weight);
    const Forward<T> job{op, rows, weights, partials, arrivals, shares, int(shared_rows)};
    if constexpr (kBuiltWithWgmma<T>) {
      if (on_warpgroups) return start_warpgroups(context, job, width);
    }
    start(context, job, width, chosen.allow_tf32);
  });
}

}  // namespace gridkit
