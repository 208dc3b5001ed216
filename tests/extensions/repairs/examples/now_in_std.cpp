#include <c10/util/Exception.h>

auto boxed(int value) { return c10::guts::make_unique<int>(value); }
std::string spelled(int value) { return c10::to_string(value); }
c10::variant<int, float> either;
