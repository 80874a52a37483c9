// Convolution and pooling in float32, channels last. jaxrt/kernels/convolution.py gives the contracts.
#include <limits>

#include "convolution/channelwise.h"
#include "convolution/winograd.h"

using namespace jaxrt;

JAXRT_KERNEL(convolve) {
  const Convolution conv(call);
  if (call.output(0).size() == 0) return;
  const Direct direct(conv);
  winograd::suits(conv) ? winograd::run(call, conv, direct) : direct.run(call);
}

JAXRT_KERNEL(depthwise) {
  const Window window(call, call.input(0), call.output(0));
  const Output output(call);
  const int64_t channels = output.channels;
  require(call.input(1).has_shape({window.taps, channels}), "the weights do not fit the input and output");
  const float* weights = call.input(1).data<float>();
  slide(
      call, window, 0.0f,
      [=](Vec sum, Vec x, int64_t tap, int64_t c, int64_t count) { return sum + x * load(weights + tap * channels + c, count); },
      [=](int64_t pixel, int64_t c, Vec sum, int64_t count) { output.write(pixel, c, sum, count); });
}

JAXRT_KERNEL(max_pool) {
  const Window window(call, call.input(0), call.output(0));
  const int64_t channels = call.output(0).dim(-1);
  float* y = call.output(0).data<float>();
  slide(
      call, window, -std::numeric_limits<float>::infinity(),
      [](Vec most, Vec x, int64_t, int64_t, int64_t) { return maximum(most, x); },
      [=](int64_t pixel, int64_t c, Vec most, int64_t count) { store(y + pixel * channels + c, most, count); });
}
