// A THCState for old code to pass around. Nothing reads it, but callers test that it is not null.
#pragma once

struct THCState;

namespace gridkit_compat {

inline THCState* thc_state() {
  static char place;
  return reinterpret_cast<THCState*>(&place);
}

}  // namespace gridkit_compat
