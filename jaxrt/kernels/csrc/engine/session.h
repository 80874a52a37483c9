// A session: its state, and all the memory that its calls need.
#pragma once

#include "engine/bundle.h"
#include "engine/team.h"

struct jaxrt_session {
  jaxrt_session(jaxrt_bundle* bundle, int threads);
  jaxrt_session(const jaxrt_session&) = delete;

  struct Progress {
    const jaxrt::Variant* variant;
    int64_t turns = 0, pulses = 0;
    int64_t waiting = 0;  // How much of an unfinished pulse is kept, in units of the time symbol.
    bool has_ended = false;
    bool is_given = false;  // Whether the inputs without a time axis are kept.
  };

  int64_t frames() const { return now.pulses * bundle->pulse + now.waiting; }

  // Runs a routine on the state, and on the inputs that have been put in `work`.
  void run(const jaxrt::Routine& routine);

  // Works on the inputs without a time axis: those of `inputs`, or where it has none, the kept ones.
  void hold(const jaxrt_tensor* inputs);

  // Takes on the initial state of a variant.
  void initialize(const jaxrt::Variant& variant);

  // The same for an empty stream, which keeps the model's own leaves.
  void resize(const jaxrt::Variant& variant);

  // It comes first, so that the threads have stopped before it lets go of the bundle.
  const std::unique_ptr<jaxrt_bundle, void (*)(jaxrt_bundle*)> bundle;
  Progress now;
  const jaxrt::Block state, work;
  const jaxrt::Block backup, carried;  // For a push that may be undone; and for `resize`.
  // For each input: one without a time axis, or the frames that wait, in room for a whole pulse.
  std::vector<jaxrt::Block> kept;
  jaxrt::Vector<jaxrt_buffer> buffers;
  jaxrt::Team team;
};

namespace jaxrt {

// Frames of a port, in memory that has `count` of them in each of its runs.
struct Frames {
  char* data;
  int64_t count;
};

// Copies `count` frames. With no `from.data`, they are zeros.
inline void copy_frames(const Port& port, Frames to, int64_t to_first, Frames from, int64_t first,
                        int64_t count) {
  for (int64_t run = 0; run < port.outer && count > 0 && port.inner > 0; ++run) {
    char* place = to.data + (run * to.count + to_first) * port.inner;
    const int64_t bytes = count * port.inner;
    if (from.data) std::memmove(place, from.data + (run * from.count + first) * port.inner, bytes);
    else std::memset(place, 0, bytes);
  }
}

}  // namespace jaxrt
