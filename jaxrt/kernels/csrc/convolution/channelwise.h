// Windows that keep the channels apart: depthwise convolution and pooling.
#pragma once

#include "convolution/problem.h"

namespace jaxrt::windows {

class Channelwise {
 public:
  // `fill` is what padding holds, and what each total starts from.
  Channelwise(const Call& call, float fill)
      : call_(call),
        window_(call, call.input(0), call.output(0)),
        x_(call.input(0).data<float>()),
        channels_(call.input(0).dim(-1)),
        fill_(fill) {
    require(call.output(0).dim(-1) == channels_, "the input and the output differ in channels");
  }

  int64_t taps() const { return window_.taps; }

  // For each pixel and vector of channels, sets a total to combine(total, x, tap, channel, count) tap
  // by tap, then calls write(pixel, channel, total, count). `count` is how many channels are left.
  template <class Combine, class Write> void run(Combine combine, Write write) const {
    if (call_.output(0).size() == 0) return;
    const int64_t width = window_.axes[2].outputs, across = ceil_div(width, kBlock);
    const int64_t blocks = window_.pixels() / width * across;
    // A tap takes several times as long as one multiply-add of a matrix product.
    const int64_t threads = threads_for(call_, 4.0 * window_.pixels() * taps() * channels_);
    const int64_t tasks = threads == 1 ? 1 : std::min(blocks, 8 * threads);
    const int64_t source_bytes = taps() * kBlock * int64_t{sizeof(float*)};
    call_.parallel(tasks, source_bytes + 4 * channels_, [&](int64_t task, Worker& worker) {
      const float** sources = reinterpret_cast<const float**>(worker.memory);
      float* padding = reinterpret_cast<float*>(worker.memory + source_bytes);
      if (worker.previous < 0) std::fill_n(padding, channels_, fill_);
      const Range own = part(blocks, tasks, task);
      Pixel first = window_.pixel(own.begin / across * width + own.begin % across * kBlock);
      for (int64_t block = own.begin; block < own.end; ++block) {
        const int64_t size = std::min<int64_t>(kBlock, width - first.at[2]);
        locate(first, padding, sources);
        int64_t c = 0;
        for (; c + kFloats <= channels_; c += kFloats) reduce(sources, first.index, size, c, kFloats, combine, write);
        if (c < channels_) reduce(sources, first.index, size, c, channels_ - c, combine, write);
        window_.advance(first, size);
      }
    });
  }

 private:
  static constexpr int kBlock = 8;  // Neighbours in a row, which are reduced side by side.
  static constexpr int kLine = 16;  // The floats in a cache line.

  // Fills sources[taps, kBlock] with what a block reads. `padding` is one pixel of it.
  void locate(const Pixel first, const float* padding, const float** sources) const {
    const Axis rows = window_.axes[1], columns = window_.axes[2];
    const int64_t channels = channels_;
    for (int64_t d = 0; d < window_.axes[0].taps; ++d) {
      for (int64_t h = 0; h < rows.taps; ++h) {
        const int64_t row = window_.row(first, d, h);
        // A block reads in strides that the processor cannot foresee. Earlier rows are in the cache already.
        if (row >= 0 && h + rows.stride >= rows.taps) prefetch(row, first.at[2] + kBlock);
        for (int64_t w = 0; w < columns.taps; ++w) {
          const int64_t left = columns.source(first.at[2], w), right = columns.source(first.at[2] + kBlock - 1, w);
          if ((row | left | right) >= 0 && columns.spread == 1) {
            const float* from = x_ + (row + left) * channels;
            JAXRT_UNROLL for (int p = 0; p < kBlock; ++p) *sources++ = from + p * columns.stride * channels;
            continue;
          }
          JAXRT_UNROLL for (int p = 0; p < kBlock; ++p) {
            const int64_t column = columns.source(first.at[2] + p, w);
            *sources++ = (row | column) < 0 ? padding : x_ + (row + column) * channels;
          }
        }
      }
    }
  }

  // Asks for a block's share of a row of the input, from the output `at` on.
  void prefetch(int64_t row, int64_t at) const {
    const Axis& columns = window_.axes[2];
    const float* from = x_ + (row + std::min(at * columns.stride, columns.inputs)) * channels_;
    const int64_t count = kBlock * std::min(columns.stride, columns.taps) * channels_;
    for (int64_t i = 0; i < count; i += kLine) __builtin_prefetch(from + i, 0, 2);
  }

  template <class Combine, class Write>
  JAXRT_INLINE void reduce(const float* const* sources, int64_t pixel, int64_t size, int64_t channel, int64_t count,
                           Combine combine, Write write) const {
    Vec totals[kBlock];
    JAXRT_UNROLL for (int p = 0; p < kBlock; ++p) totals[p] = splat(fill_);
    for (int64_t tap = 0; tap < taps(); ++tap, sources += kBlock) {
      JAXRT_UNROLL for (int p = 0; p < kBlock; ++p) {
        totals[p] = combine(totals[p], load(sources[p] + channel, count), tap, channel, count);
      }
    }
    JAXRT_UNROLL for (int p = 0; p < kBlock; ++p) {
      if (p < size) write(pixel + p, channel, totals[p], count);
    }
  }

  const Call& call_;
  const Window window_;
  const float* x_;
  const int64_t channels_;
  const float fill_;
};

}  // namespace jaxrt::windows
