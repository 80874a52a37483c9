// What happens to a sum on its way to memory: clamp(sum * scale + bias + residual, low, high).
#pragma once

#include "call.h"
#include "simd.h"

namespace jaxrt::windows {

struct Output {
  float* y;
  int64_t channels;
  const float *scale, *bias;
  const float* residual = nullptr;
  float low, high;

  // The call's inputs are x, the weights, the scale, the bias and, if there is one, the residual.
  explicit Output(const Call& call)
      : y(call.output(0).data<float>()),
        channels(call.output(0).dim(-1)),
        scale(call.input(2).data<float>()),
        bias(call.input(3).data<float>()),
        low(call.scalar<float>("low")),
        high(call.scalar<float>("high")) {
    require(call.input(2).has_shape({channels}) && call.input(3).has_shape({channels}),
            "the scale and the bias must have one value for each output channel");
    if (call.inputs() > 4) {
      require(call.input(4).size() == call.output(0).size(), "the residual and the output differ in size");
      residual = call.input(4).data<float>();
    }
  }

  // Asks for the memory that a later `write` needs. The pixel may lie beyond the last.
  JAXRT_INLINE void prefetch(int64_t pixel, int64_t channel) const {
    __builtin_prefetch(y + pixel * channels + channel, 1);
    if (residual) __builtin_prefetch(residual + pixel * channels + channel);
  }

  // Writes up to `count` channels of a pixel, from `channel` on.
  JAXRT_INLINE void write(int64_t pixel, int64_t channel, Vec sum, int64_t count) const {
    const int64_t at = pixel * channels + channel;
    sum = sum * load(scale + channel, count) + load(bias + channel, count);
    if (residual) sum += load(residual + at, count);
    store(y + at, clamp(sum, low, high), count);
  }
};

}  // namespace jaxrt::windows
