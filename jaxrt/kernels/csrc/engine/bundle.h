// An open bundle: its index, which is copied and checked, and its weights, which stay where they are.
#pragma once

#include <atomic>

#include "engine/variant.h"

struct jaxrt_bundle {
  jaxrt_bundle() = default;
  jaxrt_bundle(const jaxrt_bundle&) = delete;
  ~jaxrt_bundle();

  // The bytes of working memory that the kernels need on so many threads. It checks every call.
  jaxrt::Rehearsal rehearse(int threads) const;

  std::atomic<int> holders{1};  // Its owner, and each of its sessions.
  void* mapping = nullptr;
  size_t mapped_bytes = 0;

  const char* instructions = nullptr;
  jaxrt::Vector<int64_t> index;
  const char* weights = nullptr;
  int64_t weight_bytes = 0;
  uint64_t weights_checksum = 0, weights_identity = 0;
  uint64_t model_identity = 0, unsized_identity = 0;  // See jaxrt/runtime/wire.py.

  std::string_view notes, signature;
  int64_t pulse = 0;
  jaxrt::Vector<std::string_view> input_names, output_names;
  jaxrt::Vector<jaxrt::Variant> variants;
  int64_t most_buffers = 0;
};
