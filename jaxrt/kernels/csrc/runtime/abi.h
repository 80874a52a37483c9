// What passes between a kernel and its host, which is a bundle's session or XLA.
//
// Kernels are compiled once for each instruction set, each time with another name for the namespace `jaxrt`.
// So nothing here has code: the linker could pick a copy that the processor cannot run.
#pragma once

#include <cstdint>

#include "jaxrt.h"

struct jaxrt_buffer {
  void* data;
  jaxrt_dtype dtype;
  int rank;
  const int64_t* dims;  // Counting a 0 as 1, their product is at most 2^40.
};

// A scalar has size 1, and text is JAXRT_U8.
struct jaxrt_attribute {
  const char* name;
  int64_t name_size;
  jaxrt_dtype dtype;
  const void* data;
  int64_t size;
};

// A thread's part in one parallel loop.
struct jaxrt_worker {
  char* memory;      // Its own, aligned to a cache line. It keeps its contents from task to task.
  int64_t previous;  // The task that it ran last, or -1.
};

using jaxrt_task = void (*)(const void* closure, int64_t index, jaxrt_worker& worker);

struct jaxrt_host {
  int threads;
  void* (*shared)(jaxrt_host* host, int64_t bytes);
  void (*parallel)(jaxrt_host* host, int64_t count, int64_t bytes, jaxrt_task task, const void* closure);
};

struct jaxrt_call {
  const jaxrt_buffer* buffers;  // The inputs, and then the outputs.
  int64_t inputs, outputs;
  const jaxrt_attribute* attributes;
  int64_t attribute_count;
  const void* state;
  jaxrt_host* host;
};

struct jaxrt_kernel {
  void (*run)(const jaxrt_call& call);
  void* (*prepare)(const jaxrt_call& call);  // It sees the attributes alone. May be null.
  void (*release)(void* state);
};

// What a failed check throws. The text is a literal.
struct jaxrt_refusal {
  const char* problem;
};

// Whether the processor and the operating system can run "portable", "avx2", "avx512", "avx512bf16" or "amx" code.
// It only reads a table, but for the first question about "amx", which asks the system for its use.
extern "C" JAXRT_API bool jaxrt_supports(const char* instructions);
