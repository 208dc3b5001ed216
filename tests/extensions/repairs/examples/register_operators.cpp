#include <torch/csrc/jit/runtime/custom_operator.h>

int64_t twice(int64_t value) { return 2 * value; }

static auto registry = torch::jit::RegisterOperators("old::twice", &twice);
