// For `extern THCState* state;`, which torch used to define.
#pragma once

#include "thc_handle.h"

inline THCState* state = gridkit_compat::thc_state();
