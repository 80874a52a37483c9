// A kernel's host inside one call from XLA: its threads are XLA's, and each keeps its working memory.
#pragma once

#include "runtime/abi.h"
#include "xla/ffi/api/c_api.h"

namespace jaxrt {

struct XlaTeam : jaxrt_host {
  explicit XlaTeam(const XLA_FFI_CallFrame* frame);

  const XLA_FFI_CallFrame* frame;
};

}  // namespace jaxrt
