#include <ATen/Context.h>

extern THCState* state;

bool has_state() {
  THCState* own = at::globalContext().lazyInitCUDA();
  return own == state;
}
