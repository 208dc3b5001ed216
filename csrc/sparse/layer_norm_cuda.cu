// Every binary has every kernel. On a GPU the layer uses torch's gradient, so this one is plain.
#include "common/device.h"

#define GK_INDEPENDENT
#define GK_LANES

namespace gridkit {
namespace {

template <class Step>
void for_items(const Context& context, int64_t count, int64_t, const Step& step) {
  for_each(context, count, step);
}

template <class T>
T* fresh(Out array) {
  return array.data<T>();
}

}  // namespace
}  // namespace gridkit

#include "sparse/layer_norm_kernels.h"
