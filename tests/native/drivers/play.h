// Plays a case, and compares all that comes out with the eager model's results.
#pragma once

#include <cmath>

#include "calls.h"

// An element may differ by `tolerance` times the largest of its whole array.
template <class T>
void compare_floats(const void* got, const Array& want, const Array& whole, double tolerance) {
  const auto at = [](const void* data, size_t i) { return static_cast<const T*>(data)[i]; };
  double largest = 0;
  for (size_t i = 0; i < whole.data.size() / sizeof(T); ++i) {
    largest = std::max<double>(largest, std::abs(at(whole.data.data(), i)));
  }
  for (size_t i = 0; i < want.data.size() / sizeof(T); ++i) {
    const double x = at(got, i), y = at(want.data.data(), i);
    const bool is_close = std::abs(x - y) <= tolerance * largest;
    if (!is_close) std::fprintf(stderr, "element %zu is %.9g, and should be %.9g\n", i, x, y);
    CHECK(is_close);
  }
}

inline void compare(const jaxrt_tensor& got, const Array& want, const Array& whole) {
  CHECK(got.dtype == want.dtype && Words(got.shape, got.shape + got.rank) == want.shape);
  if (want.dtype == JAXRT_F32) compare_floats<float>(got.data, want, whole, 2e-5);
  else if (want.dtype == JAXRT_F64) compare_floats<double>(got.data, want, whole, 1e-12);
  else CHECK(std::equal(want.data.begin(), want.data.end(), static_cast<const char*>(got.data)));
}

// Of calls that have been made.
inline void compare(const jaxrt_bundle* bundle, const std::vector<Call>& calls, const Arrays& outputs) {
  CHECK(int(outputs.size()) == jaxrt_output_count(bundle));
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Array& whole = outputs[i];
    const int axis = output_port(bundle, i).time_axis;
    int64_t done = 0;
    for (const Call& call : calls) {
      const int64_t count = axis < 0 ? 0 : call.outputs[i].shape[axis];
      CHECK(axis < 0 || done + count <= whole.shape[axis]);
      compare(call.outputs[i], axis < 0 ? whole : whole.slice(axis, done, count), whole);
      done += count;
    }
    CHECK(axis < 0 || done == whole.shape[axis]);
  }
}

// Replaces a session with a fork of it, and that with a new one that has its state as bytes.
inline void hand_over(jaxrt_bundle* bundle, int threads, jaxrt_session*& session) {
  jaxrt_session* fork;
  OK(jaxrt_fork(session, &fork));
  jaxrt_stop(session);
  const std::vector<char> state = saved(fork);
  jaxrt_stop(fork);
  OK(jaxrt_start(bundle, threads, &session));
  OK(jaxrt_restore_state(session, state.data(), state.size()));
}

// Gives the number of calls.
inline int play(jaxrt_bundle* bundle, const Case& given, int threads) {
  int count = 0;
  for (const Words& cuts : {Words{kAll}, Words{5, 1, 0, 11, 2}}) {
    jaxrt_session* session;
    OK(jaxrt_start(bundle, threads, &session));
    for (const Take& take : given.takes) {
      std::vector<Call> calls = calls_of(bundle, take.inputs, cuts);
      for (size_t i = 0; i < calls.size(); ++i, ++count) {
        if (i == calls.size() / 2) hand_over(bundle, threads, session);
        for (const Arrays& fault : take.faults) {
          CHECK(calls_of(bundle, fault, {kAll})[0](session) == JAXRT_BAD_INPUT);
        }
        OK(calls[i](session));
      }
      compare(bundle, calls, take.outputs);
      if (jaxrt_pulse(bundle)) OK(jaxrt_reset(session));
    }
    jaxrt_stop(session);
  }
  return count;
}
