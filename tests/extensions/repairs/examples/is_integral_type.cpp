#include <c10/core/ScalarType.h>

bool counts(c10::ScalarType type) { return c10::isIntegralType(type); }
