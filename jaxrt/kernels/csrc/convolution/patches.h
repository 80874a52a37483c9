// Copies the inputs that some pixels read into rows, in the order of the rows of the weights.
#pragma once

#include "convolution/problem.h"

namespace jaxrt::windows {

// Cuts a patch into chunks, each short enough for a strip of its weights to stay in the first cache.
class Patches {
 public:
  static constexpr int kMostDepth = 160;               // In floats, or in pairs.
  static constexpr int kStride = kMostDepth + kPanel;  // With room for a last, whole vector.

  // Neighbours in a row of the output. If none reads padding, `corner` is where the first window starts.
  struct Segment {
    Pixel first;
    int64_t count;
    const float* corner;
  };

  struct Run {
    int64_t to, from, count;
  };

  struct Tap {
    Run channels;
    int64_t at[kAxes];
  };

  // A chunk of a patch in two forms: tap by tap, and, for a window that reads no padding, as the fewest
  // copies counted from its corner.
  struct Chunk {
    Tap taps[kMostDepth << kMayPair];
    Run runs[kMostDepth << kMayPair];
    int tap_count, run_count, depth;
  };

  explicit Patches(const Convolution& conv)
      : conv_(conv),
        window_(conv.window),
        chunk_rows_(round_up(ceil_div(conv.depth, ceil_div(conv.depth, kMostDepth << conv.paired())),
                             kPanel << conv.blocked())) {
    for (int a = 0; a < kAxes; ++a) {
      interior_[a] = window_.axes[a].interior();
      has_interior_ &= interior_[a].size() > 0;
    }
  }

  int64_t chunks() const { return ceil_div(conv_.depth, chunk_rows_); }
  Range rows(int64_t chunk) const { return {chunk * chunk_rows_, std::min((chunk + 1) * chunk_rows_, conv_.depth)}; }

  // Sets `chunk` to the part of a patch that meets some `rows` of the weights.
  void describe(Range rows, Chunk& chunk) const {
    const Axis* axes = window_.axes;
    const int64_t tap = rows.begin / conv_.inputs, line = tap / axes[2].taps;
    int64_t channel = rows.begin % conv_.inputs;
    int64_t d = line / axes[1].taps, h = line % axes[1].taps, w = tap % axes[2].taps;
    int taps = 0, runs = 0;
    for (int64_t row = rows.begin; row < rows.end; channel = 0) {
      Run run{row - rows.begin, channel, std::min(conv_.inputs - channel, rows.end - row)};
      row += run.count;
      chunk.taps[taps++] = {run, {d, h, w}};
      // Only a window that fits the input has offsets that are sure not to overflow.
      if (has_interior_) {
        run.from += conv_.channels * window_.input(0, d * axes[0].dilation, h * axes[1].dilation, w * axes[2].dilation);
        if (runs > 0 && chunk.runs[runs - 1].from + chunk.runs[runs - 1].count == run.from) {
          chunk.runs[runs - 1].count += run.count;
        } else {
          chunk.runs[runs++] = run;
        }
      }
      if (++w == axes[2].taps) w = 0, ++h;
      if (h == axes[1].taps) h = 0, ++d;
    }
    chunk.tap_count = taps, chunk.run_count = runs, chunk.depth = rows.size();
  }

  // Writes the segments of a range of pixels from `to` on, and returns their end.
  Segment* split(const float* x, Range pixels, Segment* to) const {
    const Axis& columns = window_.axes[2];
    const Range inner = interior_[2];
    for (Pixel pixel = window_.pixel(pixels.begin); pixel.index < pixels.end;) {
      const int64_t at = pixel.at[2];
      const bool inner_row = interior_[0].holds(pixel.at[0]) && interior_[1].holds(pixel.at[1]);
      const bool inside = inner_row && inner.holds(at);
      const int64_t end = inside ? inner.end : inner_row && at < inner.begin ? inner.begin : columns.outputs;
      const int64_t count = std::min(std::min(end, columns.outputs) - at, pixels.end - pixel.index);
      const float* corner = inside ? x + (window_.row(pixel, 0, 0) + columns.source(at, 0)) * conv_.channels : nullptr;
      *to++ = {pixel, count, corner};
      window_.advance(pixel, count);
    }
    return to;
  }

  // Fills one row, kStride from the last, for each pixel of a segment.
  void gather(const Chunk& chunk, const float* x, const Segment& segment, float* rows) const {
    if constexpr (kMayPair) {
      if (conv_.paired()) return gather_as(chunk, x, segment, reinterpret_cast<BFloat16*>(rows));
    }
    gather_as(chunk, x, segment, rows);
  }

 private:
  template <class X> static constexpr int kPerRow = kStride * sizeof(float) / sizeof(X);

  template <class X> void gather_as(const Chunk& chunk, const float* x, const Segment& segment, X* rows) const {
    const Axis columns = window_.axes[2];
    const int64_t channels = conv_.channels, count = segment.count;
    // What completes a last pair or step meets weights of zero, and so must not be a NaN.
    if (const int64_t step = conv_.blocked() ? amx::kBlock : 2; std::is_same_v<X, BFloat16> && chunk.depth % step) {
      for (int64_t p = 0; p < count; ++p) std::memset(rows + p * kPerRow<X> + chunk.depth, 0, sizeof(Vec));
    }
    if (const float* corner = segment.corner) {
      for (const Run run : Span<Run>{chunk.runs, chunk.run_count}) {
        copy(run, count, rows, [=](int64_t p) { return corner + p * columns.stride * channels; });
      }
      return;
    }
    for (const Tap& tap : Span<Tap>{chunk.taps, chunk.tap_count}) {
      const int64_t row = window_.row(segment.first, tap.at[0], tap.at[1]), first = segment.first.at[2], w = tap.at[2];
      copy(tap.channels, count, rows, [=](int64_t p) {
        const int64_t column = columns.source(first + p, w);
        return (row | column) < 0 ? nullptr : x + (row + column) * channels;
      });
    }
  }

  // Copies a run from source(p) to each row p. A null source is padding. Whole vectors are stored,
  // so what follows the run in a row must be written after it.
  template <class X, class Source> JAXRT_INLINE static void copy(const Run run, int64_t count, X* rows, Source source) {
    const int64_t whole = (run.count - 1) / kFloats * kFloats, rest = run.count - whole;
    for (int64_t p = 0; p < count; ++p) {
      X* to = rows + p * kPerRow<X> + run.to;
      const float* from = source(p);
      for (int64_t i = 0; i < whole; i += kFloats) store(to + i, from ? load(from + run.from + i) : Vec{});
      store(to + whole, from ? load(from + run.from + whole, rest) : Vec{});
    }
  }

  const Convolution& conv_;
  const Window& window_;
  const int64_t chunk_rows_;
  Range interior_[kAxes];
  bool has_interior_ = true;
};

}  // namespace jaxrt::windows
