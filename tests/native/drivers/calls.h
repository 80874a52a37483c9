// Calls of the library, with their tensors made ahead of time.
#pragma once

#include <algorithm>

#include "case.h"

inline constexpr int64_t kAll = INT64_MAX;

inline jaxrt_port input_port(const jaxrt_bundle* bundle, int index) {
  jaxrt_port port;
  OK(jaxrt_input(bundle, 0, index, &port));
  return port;
}

inline jaxrt_port output_port(const jaxrt_bundle* bundle, int index) {
  jaxrt_port port;
  OK(jaxrt_output(bundle, 0, index, &port));
  return port;
}

// Each tensor has an allocation of its own and of its exact size, so that AddressSanitizer sees its ends.
struct Call {
  enum Kind { kRun, kPush, kFlush };

  Call(const jaxrt_bundle* bundle, Kind kind, Arrays given, int64_t length)
      : kind(kind), arrays(std::move(given)), rooms(jaxrt_output_count(bundle)) {
    for (const Array& array : arrays) inputs.push_back(array.tensor());
    for (size_t i = 0; i < rooms.size(); ++i) {
      rooms[i].resize(std::min<size_t>(jaxrt_output_bytes(bundle, i, length), 1 << 20));
      outputs.push_back({rooms[i].data(), rooms[i].size(), {}, 0, {}});
    }
  }
  Call(Call&&) = default;

  jaxrt_status operator()(jaxrt_session* session, int64_t last = kAll) {
    if (kind == kRun) return jaxrt_run(session, inputs.data(), outputs.data());
    if (kind == kFlush) return jaxrt_flush(session, outputs.data());
    if (last == kAll) return jaxrt_push(session, inputs.data(), outputs.data());
    return jaxrt_push_last(session, inputs.data(), outputs.data(), last);
  }

  Kind kind;
  Arrays arrays;
  std::vector<std::vector<char>> rooms;
  std::vector<jaxrt_tensor> inputs, outputs;
};

// How far some inputs advance the time symbol.
inline int64_t length_of(const jaxrt_bundle* bundle, const Arrays& inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const jaxrt_port port = input_port(bundle, i);
    const int axis = port.time_axis;
    if (axis >= 0) return inputs[i].shape[axis] / (port.shape[axis] / jaxrt_pulse(bundle));
  }
  return 0;
}

// A turn; or pushes whose lengths go round `cuts`, and a flush. Only the first has the inputs without time.
inline std::vector<Call> calls_of(const jaxrt_bundle* bundle, const Arrays& inputs, const Words& cuts) {
  std::vector<Call> calls;
  const int64_t length = length_of(bundle, inputs);
  for (int64_t done = 0, count; done < length; done += count) {
    count = std::min(cuts[calls.size() % cuts.size()], length - done);
    Arrays chunk(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      const int axis = input_port(bundle, i).time_axis;
      const int64_t each = axis < 0 ? 0 : inputs[i].shape[axis] / length;
      if (axis >= 0) chunk[i] = inputs[i].slice(axis, done * each, count * each);
      else if (calls.empty()) chunk[i] = inputs[i];
    }
    calls.emplace_back(bundle, Call::kPush, std::move(chunk), count);
  }
  if (jaxrt_pulse(bundle)) calls.emplace_back(bundle, Call::kFlush, Arrays(), 0);
  else calls.emplace_back(bundle, Call::kRun, inputs, 0);
  return calls;
}

inline std::vector<char> saved(const jaxrt_session* session) {
  std::vector<char> state(jaxrt_state_bytes(session));
  OK(jaxrt_save_state(session, state.data(), state.size()));
  return state;
}
