#include "common/pages.h"
#include "common/parallel.h"

// For a loop over the lanes of one vector, which GCC would unroll into scalars.
#define GK_LANES _Pragma("GCC unroll 1")

namespace gridkit {
namespace {

// `work` is that of all items together.
template <class Step>
void for_items(const Context& context, int64_t count, int64_t work, const Step& step) {
  for_each(context, count, 1 + work / larger<int64_t>(1, count), step);
}

}  // namespace
}  // namespace gridkit

#include "sparse/layer_norm_kernels.h"
