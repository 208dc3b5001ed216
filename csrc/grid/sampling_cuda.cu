#include "grid/kernels.h"
#include "grid/lattice_cuda.h"
#include "grid/sampling.h"

namespace gridkit {
namespace {

// A thread for each channel of each point: neighbouring threads write neighbouring samples.
template <class T>
__global__ void sampling_kernel(Neighborhoods op, const T* features, T* samples) {
  for (int64_t item = first_item(); item < op.total() * op.channels; item += item_step()) {
    const int64_t point = item / op.channels, channel = item - point * op.channels;
    const Site<float> site = op.locate(point);
    const T* plane = features + op.plane(point / op.count, channel);
    T* out = samples + op.row(point, 0, 0, 0) + channel;
    for (int v0 = site.v0; v0 < site.v0 + op.width(); ++v0) {
      for (int v1 = site.v1; v1 < site.v1 + op.width(); ++v1) {
        for (int v2 = site.v2; v2 < site.v2 + op.width(); ++v2, out += op.channels) {
          const bool present = site.active && op.volume.contains(v0, v1, v2);
          *out = present ? plane[op.volume.index(v0, v1, v2)] : T{};
        }
      }
    }
  }
}

}  // namespace

void sampling_keys(const Context& context, In points, int scale, int neighborhood, Out keys) {
  write_keys(context, Neighborhoods(points, 0, {scale, scale, scale}, neighborhood), keys);
}

void sampling_forward(const Context& context, In points, In features, int neighborhood,
                      Out samples) {
  const Neighborhoods op(points, features.shape[1], Volume::of(features), neighborhood);
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    launch_over(context, op.total() * op.channels, sampling_kernel<T>, op, features.data<T>(),
                samples.data<T>());
  });
}

void sampling_backward(const Context& context, In points, In grad_samples, int neighborhood,
                       In keys, In order, Out crowds, Out grad_features) {
  with_float_type(grad_samples, [&](auto zero) {
    const SamplingGradient<decltype(zero)> op(points, grad_samples, neighborhood, grad_features);
    scatter(context, op, keys, order, crowds, grad_features);
  });
}

}  // namespace gridkit
