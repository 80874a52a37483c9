// A whole step as data: a list of kernel calls, whose buffers lie at fixed offsets in a few spaces of memory.
// It is what a bundle runs, and what XLA calls for a live plan. jaxrt/kernels/program.py writes it.
#pragma once

#include "engine/reader.h"

namespace jaxrt {

// A kernel with its attributes, and what it has prepared from them.
class Prepared {
 public:
  Prepared(const jaxrt_kernel* kernel, Vector<jaxrt_attribute> attributes);

  void run(const jaxrt_buffer* buffers, int64_t inputs, int64_t outputs, jaxrt_host* host) const {
    const int64_t count = attributes_.size();
    kernel_->run({buffers, inputs, outputs, attributes_.data(), count, state_.get(), host});
  }

 private:
  const jaxrt_kernel* kernel_;
  Vector<jaxrt_attribute> attributes_;
  std::unique_ptr<void, void (*)(void*)> state_;
};

// The host of a rehearsal, which runs no task and notes how much memory the kernels ask for.
struct Rehearsal : jaxrt_host {
  explicit Rehearsal(int threads);

  int64_t shared_bytes = 0, own_bytes = 0;
};

class Program {
 public:
  struct Space {
    int64_t bytes;
    bool writable;
  };

  // Checks that every buffer lies in its space. The words must outlast it.
  Program(Reader reader, std::string_view instructions);

  const Vector<Space>& spaces() const { return spaces_; }

  // How many buffers the `room` of `run` must hold.
  int64_t most_buffers() const { return most_buffers_; }

  // With a Rehearsal, `spaces` is null. Once that has passed, no run with as many threads can fail.
  void run(char* const* spaces, jaxrt_buffer* room, jaxrt_host* host) const;

 private:
  struct Place {
    int64_t space, offset, bytes;
    jaxrt_dtype dtype;
    Span<int64_t> shape;
  };

  struct Step {
    Prepared call;
    Vector<Place> places;
    int64_t inputs;
  };

  Place read_place(Reader& reader) const;
  Step read_step(Reader& reader, std::string_view instructions) const;

  Vector<Space> spaces_;
  Vector<Step> steps_;
  int64_t most_buffers_ = 0;
};

}  // namespace jaxrt
