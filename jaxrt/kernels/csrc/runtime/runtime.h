// What the families share at run time: one library, built for any processor.
#pragma once

#include <cstdint>

#include "xla/ffi/api/c_api.h"

#define JAXRT_EXPORT extern "C" __attribute__((visibility("default")))

// Whether the processor and the operating system can run "avx2", "avx512" or "avx512bf16" code.
JAXRT_EXPORT bool jaxrt_supports(const char* instructions);

// The size of XLA's intra-op thread pool, and 1 if it has none.
JAXRT_EXPORT int jaxrt_threads(const XLA_FFI_CallFrame* frame);

// Runs task(closure, i) for each i below `count`, and returns when all have ended.
// The result is false if a task threw.
JAXRT_EXPORT bool jaxrt_parallel(const XLA_FFI_CallFrame* frame, int64_t count,
                                 void (*task)(const void*, int64_t), const void* closure);
