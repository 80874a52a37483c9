// Any convolution, as a product of patches and weights. Patches are gathered a cache's worth at a time.
#pragma once

#include <numeric>

#include "convolution/patches.h"

namespace jaxrt::windows {

class Direct {
 public:
  // With these limits, a task's patches and sums stay in the second cache.
  static constexpr int kMostPixels = 96, kMostStrips = 512 / kStrip;

  explicit Direct(const Convolution& conv) : conv_(conv), patches_(conv) {}

  void run(const Call& call) const {
    const int64_t pixels = conv_.window.pixels(), strips = conv_.strips(), groups = conv_.groups;
    const int64_t threads = threads_for(call, double(pixels) * conv_.depth * strips * kStrip * groups);
    const Grid grid = Grid::choose(pixels, kMostPixels, strips, kMostStrips, threads / std::gcd(threads, groups));
    const int64_t floats = room(ceil_div(pixels, grid.row_parts), ceil_div(strips, grid.strip_parts));
    call.parallel(grid.tasks() * groups, 4 * floats, [&](int64_t i, Worker& worker) {
      const Range own = grid.rows(pixels, i / groups);
      compute({&own, 1}, i % groups, grid.strips(strips, i / groups), reinterpret_cast<float*>(worker.memory));
    });
  }

  // The floats that `compute` works in.
  int64_t room(int64_t pixels, int64_t strips) const {
    return widened() + padded(pixels) * (kStride + kStrip * (patches_.chunks() == 1 ? 1 : strips));
  }

  // Writes some strips of a group, for ranges of at most kMostPixels pixels in all.
  void compute(Span<Range> ranges, int64_t group, Range strips, float* room) const {
    float* rows = room + widened();
    const float* x = conv_.x + group * conv_.inputs;
    Patches::Segment segments[kMostPixels], *end = segments;
    int64_t pixels[kMostPixels], count = 0;
    for (const Range range : ranges) {
      end = patches_.split(x, range, end);
      for (int64_t pixel = range.begin; pixel < range.end; ++pixel) pixels[count++] = pixel;
    }

    const int64_t last = patches_.chunks() - 1;
    // With one chunk a strip is written at once, and the next can use its room.
    const int64_t sum_stride = last == 0 ? 0 : padded(count) * kStrip;
    Patches::Chunk copies;
    const amx::Unit unit(conv_.blocked());

    for (int64_t chunk = 0; chunk <= last; ++chunk) {
      patches_.describe(patches_.rows(chunk), copies);
      float* row = rows;
      for (const Patches::Segment* segment = segments; segment != end; row += segment++->count * kStride) {
        patches_.gather(copies, x, *segment, row);
      }
      for (int64_t s = strips.begin; s < strips.end; ++s) {
        float* sums = rows + padded(count) * kStride + (s - strips.begin) * sum_stride;
        Strip strip = conv_.strip(group, s, patches_.rows(chunk));
        if (conv_.form == Form::kWidened) strip = widen(strip, copies.depth, room);
        const Strip next = s + 1 < strips.end
                               ? conv_.strip(group, s + 1, patches_.rows(chunk))
                               : conv_.strip(group, strips.begin, patches_.rows(chunk < last ? chunk + 1 : 0));
        const auto done = [&](int first, int size) {
          if (chunk == last) write(pixels + first, size, group, s, sums + first * kStrip);
        };
        conv_.blocked()  ? multiply_blocks<kStride>(rows, count, strip, sums, chunk > 0, next, done)
        : conv_.paired() ? multiply<kStride, kMayPair>(rows, count, strip, sums, chunk > 0, next, done)
                         : multiply<kStride>(rows, count, strip, sums, chunk > 0, next, done);
      }
    }
  }

 private:
  static constexpr int kStride = Patches::kStride;

  int64_t padded(int64_t pixels) const { return round_up(pixels, conv_.blocked() ? amx::kHalf : 1); }

  // The floats for a chunk of a strip whose weights are widened.
  int64_t widened() const { return conv_.form == Form::kWidened ? Patches::kMostDepth * kStrip : 0; }

  void write(const int64_t* pixels, int count, int64_t group, int64_t strip, const float* sums) const {
    const Output output = conv_.output;  // A copy, which no store can alias.
    const int64_t channel = group * conv_.outputs + strip * kStrip;
    const auto write_width = [&](int64_t width) JAXRT_INLINED {
      for (int p = 0; p < count; ++p) {
        const int64_t pixel = pixels[p];
        JAXRT_UNROLL for (int c = 0; c < kStrip; c += kFloats) {
          if (c >= width) break;
          if (c % kPanel == 0) output.prefetch(pixel + count, channel + c);
          output.write(pixel, channel + c, load(sums + p * kStrip + c), width - c);
        }
      }
    };
    const int64_t left = conv_.outputs - strip * kStrip;
    left >= kStrip ? write_width(kStrip) : write_width(left);
  }

  const Convolution& conv_;
  const Patches patches_;
};

}  // namespace jaxrt::windows
