// Where a sliding window reads. Arrays are [batch, depth, height, width, channels].
#pragma once

#include "call.h"

namespace jaxrt::windows {

inline constexpr int kAxes = 3;

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  bool holds(int64_t i) const { return begin <= i && i < end; }
};

// One of `parts` nearly equal parts of [0, total).
inline Range part(int64_t total, int64_t parts, int64_t i) {
  const int64_t least = total / parts, longer = total % parts, begin = i * least + std::min(i, longer);
  return {begin, begin + least + (i < longer)};
}

// One spatial axis, in the terms of `lax.conv_general_dilated`. `spread` is the input's dilation.
struct Axis {
  int64_t inputs, outputs, taps, stride, dilation, spread, padding;

  // The input that a tap of an output reads, or -1 for padding.
  int64_t source(int64_t output, int64_t tap) const {
    int64_t at = output * stride + tap * dilation - padding;
    if (spread != 1) at = at % spread == 0 ? at / spread : -1;
    return 0 <= at && at < inputs ? at : -1;
  }

  // The outputs that read no padding.
  Range interior() const {
    const int64_t starts = inputs + padding - (taps - 1) * dilation;
    if (spread != 1 || starts <= 0) return {0, 0};
    return {ceil_div(std::max<int64_t>(padding, 0), stride), ceil_div(starts, stride)};
  }
};

// One position of the output. `index` counts them in row-major order.
struct Pixel {
  int64_t index, image, at[kAxes];
};

// Every read is checked against the input's own shape, so no attribute can lead outside it.
struct Window {
  Axis axes[kAxes];
  int64_t images, taps = 1;

  Window(const Call& call, const Buffer& x, const Buffer& y) : images(x.dim(0)) {
    require(x.rank() == kAxes + 2 && y.rank() == kAxes + 2, "the input and the output must have five axes");
    require(y.dim(0) == images, "the input and the output differ in batch size");
    const auto attribute = [&](const char* name, int axis, int64_t least) {
      const int64_t value = call.array(name)[axis];
      require(least <= value && value <= kLimit, "a window's size, stride, dilation or padding is out of range");
      return value;
    };
    for (int a = 0; a < kAxes; ++a) {
      axes[a] = {x.dim(a + 1), y.dim(a + 1), attribute("taps", a, 1), attribute("strides", a, 1),
                 attribute("dilation", a, 1), attribute("spread", a, 1), attribute("padding", a, -kLimit)};
      require(axes[a].outputs <= kMostOutputs, "an axis is too long");
      taps *= axes[a].taps;
      require(taps <= kLimit, "the window is too large");
    }
  }

  int64_t pixels() const { return images * axes[0].outputs * axes[1].outputs * axes[2].outputs; }

  Pixel pixel(int64_t index) const {
    Pixel pixel{index, index, {}};
    for (int a = kAxes - 1; a >= 0; --a) {
      pixel.at[a] = pixel.image % axes[a].outputs;
      pixel.image /= axes[a].outputs;
    }
    return pixel;
  }

  // Moves on by `count` pixels, at most to the start of the next row.
  void advance(Pixel& pixel, int64_t count) const {
    pixel.index += count;
    pixel.at[2] += count - 1;
    for (int a = kAxes - 1; a >= 0; --a) {
      if (++pixel.at[a] < axes[a].outputs) return;
      pixel.at[a] = 0;
    }
    ++pixel.image;
  }

  // The row-major index of an input position, or -1 if a coordinate is.
  int64_t input(int64_t image, int64_t d, int64_t h, int64_t w) const {
    return (d | h | w) < 0 ? -1 : ((image * axes[0].inputs + d) * axes[1].inputs + h) * axes[2].inputs + w;
  }

  // Where the row of the input starts that a pixel's taps (d, h, ...) read, or -1 for padding.
  int64_t row(const Pixel& pixel, int64_t d, int64_t h) const {
    return input(pixel.image, axes[0].source(pixel.at[0], d), axes[1].source(pixel.at[1], h), 0);
  }

 private:
  // Keeps the products of positions, strides and sizes far from overflow.
  static constexpr int64_t kLimit = 1 << 24, kMostOutputs = int64_t{1} << 36;
};

}  // namespace jaxrt::windows
