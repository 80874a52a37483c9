// Convolution and pooling of float32, channels last. jaxrt/kernels/convolution.py gives the contracts.
#include <limits>

#include "convolution/channelwise.h"
#include "convolution/winograd.h"

using namespace jaxrt;
using namespace jaxrt::windows;

// No weights vouch for the size of a pooling's window, and its working memory grows with it.
constexpr int64_t kMostPooled = 1 << 16;

JAXRT_KERNEL(convolve) {
  const Convolution conv(call);
  if (call.output(0).size() == 0) return;
  const Direct direct(conv);
  if (conv.blocked() || !winograd::applies(conv)) return direct.run(call);

  using namespace winograd;
  const double plain = double(conv.window.pixels()) * conv.depth * conv.outputs / (conv.paired() ? 2 : 1);
  const double fours = cost<Fours>(conv), least = std::min(plain, fours);
  if constexpr (kMayPair) {
    // With an odd number of inputs, pairs would straddle the taps.
    if (conv.paired() && conv.inputs % 2 == 0 && cost<Twos<BFloat16>>(conv) < least) {
      return run<Twos<BFloat16>>(call, conv, direct);
    }
  }
  if (cost<Twos<float>>(conv) < least) return run<Twos<float>>(call, conv, direct);
  fours < plain ? run<Fours>(call, conv, direct) : direct.run(call);
}

JAXRT_KERNEL(depthwise) {
  const Channelwise slide(call, 0.0f);
  const Output output(call);
  const int64_t channels = output.channels;
  require(call.input(1).has_shape({slide.taps(), channels}), "the weights do not fit the input and output");
  const float* weights = call.input(1).data<float>();
  slide.run(
      [=](Vec sum, Vec x, int64_t tap, int64_t c, int64_t count) {
        return sum + x * load(weights + tap * channels + c, count);
      },
      [=](int64_t pixel, int64_t c, Vec sum, int64_t count) { output.write(pixel, c, sum, count); });
}

JAXRT_KERNEL(max_pool) {
  const Channelwise slide(call, -std::numeric_limits<float>::infinity());
  require(slide.taps() <= kMostPooled, "the window is too large");
  const int64_t channels = call.output(0).dim(-1);
  float* y = call.output(0).data<float>();
  slide.run(
      [](Vec most, Vec x, int64_t, int64_t, int64_t) { return maximum(most, x); },
      [=](int64_t pixel, int64_t c, Vec most, int64_t count) { store(y + pixel * channels + c, most, count); });
}
