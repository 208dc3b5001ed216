// What the dispatch macros used to accept.
#pragma once

namespace detail {
// For tensor.type(). As a template it needs no header, and yields to torch's own overloads.
template <typename Type>
auto scalar_type(const Type& type) -> decltype(type.scalarType()) {
  return type.scalarType();
}
}  // namespace detail

// One case of a project's own dispatch macro, as AT_PRIVATE_CASE_TYPE was.
#define GRIDKIT_CASE_TYPE(enum_type, type, ...) \
  case enum_type: {                             \
    using scalar_t = type;                      \
    return __VA_ARGS__();                       \
  }
