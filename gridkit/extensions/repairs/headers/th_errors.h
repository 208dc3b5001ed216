// TH's errors. They take printf's formats, and reach Python as RuntimeError.
#pragma once

// As TH did. With <cmath> and <cstdlib> alone, abs(-1.5) is that of an int.
#include <math.h>
#include <stdlib.h>

#include <cstdarg>
#include <cstdio>
#include <stdexcept>
#include <string>

namespace gridkit_compat {

[[noreturn]] inline void fail(const char* file, int line, const std::string& prefix,
                              const char* format, ...) {
  char message[2048];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof(message), format, arguments);
  va_end(arguments);
  throw std::runtime_error(prefix + message + " at " + file + ":" + std::to_string(line));
}

}  // namespace gridkit_compat

#define GRIDKIT_FAIL_UNLESS(condition, prefix, ...)                                    \
  do {                                                                                 \
    if (!(condition)) ::gridkit_compat::fail(__FILE__, __LINE__, prefix, __VA_ARGS__); \
  } while (false)

#ifndef THError
#define THError(...) ::gridkit_compat::fail(__FILE__, __LINE__, "", __VA_ARGS__)
#endif
#ifndef THArgCheck
#define THArgCheck(condition, number, ...) \
  GRIDKIT_FAIL_UNLESS(condition, "invalid argument " + std::to_string(number) + ": ", __VA_ARGS__)
#endif
#ifndef THAssert
#define THAssert(condition) GRIDKIT_FAIL_UNLESS(condition, "", "Assertion `%s' failed.", #condition)
#endif
#ifndef THAssertMsg
#define THAssertMsg(condition, ...) \
  GRIDKIT_FAIL_UNLESS(condition, "Assertion `" #condition "' failed. ", __VA_ARGS__)
#endif
