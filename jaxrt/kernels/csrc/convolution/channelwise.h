// Windows that keep the channels apart: depthwise convolution and pooling.
#pragma once

#include <vector>

#include "convolution/problem.h"

namespace jaxrt {

// For each pixel and vector of channels, starts a total at `fill`, which is also what padding holds,
// and sets it to combine(total, x, tap, channel, count) tap by tap. Then calls
// write(pixel, channel, total, count). `count` is how many channels are left.
template <class Combine, class Write>
void slide(const Call& call, const Window& window, float fill, Combine combine, Write write) {
  constexpr int kBlock = 8;  // Neighbours in a row, which are reduced side by side.
  const float* x = call.input(0).data<float>();
  const int64_t channels = call.input(0).dim(-1);
  require(call.output(0).dim(-1) == channels, "the input and the output differ in channels");
  if (call.output(0).size() == 0) return;

  const Axis* axes = window.axes;
  const std::vector<float> padding(channels, fill);
  const int64_t across = ceil_div(axes[2].outputs, kBlock), blocks = window.pixels() / axes[2].outputs * across;
  // A tap takes several times as long as one multiply-add of a matrix product.
  const int64_t threads = threads_for(call, 4 * window.pixels() * window.taps * channels);
  const int64_t tasks = threads == 1 ? 1 : std::min(blocks, 8 * threads);

  call.parallel(tasks, [&](int64_t task) {
    static thread_local Scratch scratch;
    const int64_t taps = window.taps;
    const float** const sources = scratch.get<const float*>(taps * kBlock);
    const Range range = part(blocks, tasks, task);
    for (int64_t block = range.begin; block < range.end; ++block) {
      const Pixel first = window.pixel(block / across * axes[2].outputs + block % across * kBlock);
      const int64_t size = std::min<int64_t>(kBlock, axes[2].outputs - first.at[2]);
      const float** to = sources;
      for (int64_t d = 0; d < axes[0].taps; ++d) {
        for (int64_t h = 0; h < axes[1].taps; ++h) {
          const int64_t line = window.input(first.image, axes[0].source(first.at[0], d), axes[1].source(first.at[1], h), 0);
          const Axis columns = axes[2];
          for (int64_t w = 0; w < columns.taps; ++w) {
            JAXRT_UNROLL for (int p = 0; p < kBlock; ++p) {
              const int64_t column = columns.source(first.at[2] + p, w);
              *to++ = (line | column) < 0 ? padding.data() : x + (line + column) * channels;
            }
          }
        }
      }
      const auto reduce_block = [=](int64_t c, int64_t count) __attribute__((always_inline)) {
        Vec totals[kBlock];
        JAXRT_UNROLL for (int p = 0; p < kBlock; ++p) totals[p] = splat(fill);
        for (int64_t tap = 0; tap < taps; ++tap) {
          JAXRT_UNROLL for (int p = 0; p < kBlock; ++p) {
            totals[p] = combine(totals[p], load(sources[tap * kBlock + p] + c, count), tap, c, count);
          }
        }
        JAXRT_UNROLL for (int p = 0; p < kBlock; ++p) {
          if (p < size) write(first.index + p, c, totals[p], count);
        }
      };
      int64_t c = 0;
      for (; c + kLanes <= channels; c += kLanes) reduce_block(c, kLanes);
      if (c < channels) reduce_block(c, channels - c);
    }
  });
}

}  // namespace jaxrt
