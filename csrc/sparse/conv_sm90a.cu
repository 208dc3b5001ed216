// The convolution and its weight gradient on the warpgroups of 9.0. A file of this name is compiled
// for sm_90a alone, and only in a build that includes 9.0.
#include "sparse/conv_block.h"
#include "sparse/conv_gradient_block.h"
#include "sparse/warpgroups.h"

namespace gridkit {
namespace {

template <class T, int Width>
__global__ void __launch_bounds__(2 * kWarpgroupSize, Width == 256 ? 1 : 2)
    wgmma_forward_kernel(const Forward<T> job) {
  compute_tile<T, Width, ForwardWarpgroup<T, Width>>(job, job.weight.transposed);
}

template <class T, int Side>
__global__ void __launch_bounds__(2 * Side, 256 / Side)
    wgmma_gradient_kernel(const Gradient<T> job) {
  sum_share<T, Side, GradientWarpgroup<T, Side>>(job);
}

template <int Width, class T>
void start(const Context& context, const Forward<T>& job) {
  using Warp = ForwardWarpgroup<T, Width>;
  start_tiles<Width, Warp>(context, wgmma_forward_kernel<T, Width>, job, Warp::kLeastStages);
}

template <int Side, class T>
void start(const Context& context, const Gradient<T>& job) {
  using Warp = GradientWarpgroup<T, Side>;
  start_shares<Side, Warp>(context, wgmma_gradient_kernel<T, Side>, job, Warp::kLeastStages);
}

}  // namespace

template <class T>
void start_warpgroups(const Context& context, const Forward<T>& job, int width) {
  if (width == 64) return start<64>(context, job);
  if (width == 96) return start<96>(context, job);
  width == 128 ? start<128>(context, job) : start<256>(context, job);
}

template <class T>
void start_warpgroups(const Context& context, const Gradient<T>& job, int side) {
  side == 128 ? start<128>(context, job) : start<64>(context, job);
}

template void start_warpgroups(const Context&, const Forward<Half>&, int);
template void start_warpgroups(const Context&, const Forward<BFloat16>&, int);
template void start_warpgroups(const Context&, const Gradient<Half>&, int);
template void start_warpgroups(const Context&, const Gradient<BFloat16>&, int);

}  // namespace gridkit
