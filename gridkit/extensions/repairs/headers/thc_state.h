// For `extern THCState* state;`, which torch used to define. Nothing reads it.
#pragma once

struct THCState;
inline THCState* state = nullptr;
