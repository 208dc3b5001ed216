// Tensor::is_variable(), as torch last had it: false only where autograd is switched off.
#pragma once

#include <ATen/core/TensorBase.h>

namespace gridkit_compat {

inline bool is_variable(const at::TensorBase&) {
  return !at::impl::variable_excluded_from_dispatch();
}

}  // namespace gridkit_compat
