#include "engine/errors.h"

#include <cstdarg>
#include <cstdio>

namespace {
thread_local char last_error[1024];
}

jaxrt_status jaxrt::fail(jaxrt_status status, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(last_error, sizeof last_error, format, arguments);
  va_end(arguments);
  return status;
}

const char* jaxrt_last_error() { return last_error; }
