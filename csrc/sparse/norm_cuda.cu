// Every binary has every kernel. On a GPU the layers use torch's normalisation, so these are plain.
#include "common/device.h"

#define GK_INDEPENDENT
#define GK_LANES

namespace gridkit {
namespace {

// Neighbouring threads read neighbouring channels.
constexpr int kBlock = 1;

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

#include "sparse/norm_kernels.h"
