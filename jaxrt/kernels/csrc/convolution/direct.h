// Any convolution, as a product of patches and weights. Patches are gathered a cache's worth at a time.
#pragma once

#include <vector>

#include "convolution/problem.h"

namespace jaxrt {

class Direct {
 public:
  static constexpr int kMostPixels = 96;

  explicit Direct(const Convolution& conv) : conv_(conv) {
    const Axis* axes = conv.window.axes;
    const int64_t count = ceil_div(conv.depth, kMostDepth);
    const int64_t size = round_up(ceil_div(conv.depth, count), kPanel);
    for (int64_t begin = 0; begin < conv.depth; begin += size) {
      Chunk chunk{{begin, std::min(begin + size, conv.depth)}, {}, {}};
      for (int64_t row = begin; row < chunk.rows.end;) {
        const int64_t tap = row / conv.inputs, channel = row % conv.inputs, line = tap / axes[2].taps;
        const Run run{row - begin, channel, std::min(conv.inputs - channel, chunk.rows.end - row)};
        const Tap next{run, {line / axes[1].taps, line % axes[1].taps, tap % axes[2].taps}};
        chunk.taps.push_back(next);
        const int64_t from = channel + conv.channels * conv.window.input(0, next.at[0] * axes[0].dilation,
                                                                         next.at[1] * axes[1].dilation,
                                                                         next.at[2] * axes[2].dilation);
        if (!chunk.runs.empty() && chunk.runs.back().from + chunk.runs.back().count == from) {
          chunk.runs.back().count += run.count;
        } else {
          chunk.runs.push_back({run.to, from, run.count});
        }
        row += run.count;
      }
      chunks_.push_back(std::move(chunk));
    }
  }

  void run(const Call& call) const {
    const int64_t pixels = conv_.window.pixels(), strips = conv_.strips();
    const int64_t threads = threads_for(call, pixels * conv_.depth * strips * kStrip * conv_.groups);
    const Grid grid = Grid::choose(pixels, kMostPixels, strips, kMostStrips, ceil_div(threads, conv_.groups));
    call.parallel(grid.tasks() * conv_.groups, [&](int64_t i) {
      const int64_t task = i / conv_.groups;
      const Range rows = grid.rows(pixels, task);
      Pixel list[kMostPixels], pixel = conv_.window.pixel(rows.begin);
      for (int64_t p = 0; p < rows.size(); ++p, conv_.window.advance(pixel)) list[p] = pixel;
      compute(list, rows.size(), i % conv_.groups, grid.strips(strips, task));
    });
  }

  // Writes some strips of a group, for at most kMostPixels pixels.
  void compute(const Pixel* pixels, int count, int64_t group, Range strips) const {
    static thread_local Scratch scratch;
    const bool one_chunk = chunks_.size() == 1;
    float* patches = scratch.get<float>(count * (kStride + (one_chunk ? 1 : strips.size()) * kStrip));
    const float* x = conv_.x + group * conv_.inputs;
    const float* corners[kMostPixels];
    for (int p = 0; p < count; ++p) corners[p] = corner(x, pixels[p]);

    for (const Chunk& chunk : chunks_) {
      const bool first = &chunk == &chunks_.front(), last = &chunk == &chunks_.back();
      for (int p = 0; p < count; ++p) gather(chunk, x, pixels[p], corners[p], patches + p * kStride);
      for (int64_t s = strips.begin; s < strips.end; ++s) {
        float* sums = patches + count * (kStride + (one_chunk ? 0 : s - strips.begin) * kStrip);
        const Strip next = s + 1 < strips.end ? conv_.strip(group, s + 1, chunk.rows)
                                              : conv_.strip(group, strips.begin, (&chunk + !last)->rows);
        multiply<kStride>(patches, count, conv_.strip(group, s, chunk.rows), sums, !first, next, [&](int p, int n) {
          if (last) write(pixels + p, n, group, s, sums + p * kStrip);
        });
      }
    }
  }

 private:
  // A chunk of a strip stays in the first cache, and a task's patches and sums in the second.
  static constexpr int kMostDepth = 160, kMostStrips = 512 / kStrip;
  static constexpr int kStride = kMostDepth + kPanel;  // With room for a last, whole vector.

  struct Run {
    int64_t to, from, count;
  };

  struct Tap {
    Run channels;
    int64_t at[kAxes];
  };

  // Some rows of the weights, and the same part of a patch in two forms: tap by tap, and, for a
  // window that reads no padding, as the fewest copies counted from its corner.
  struct Chunk {
    Range rows;
    std::vector<Tap> taps;
    std::vector<Run> runs;
  };

  // Where a pixel's window starts, or null if it reads padding.
  const float* corner(const float* x, const Pixel& pixel) const {
    for (int a = 0; a < kAxes; ++a) {
      if (!conv_.window.axes[a].reads_no_padding(pixel.at[a])) return nullptr;
    }
    return x + conv_.window.source(pixel, {0, 0, 0}) * conv_.channels;
  }

  JAXRT_INLINE static void copy(const float* from, Run run, float* patch) {
    for (int64_t i = 0; i < run.count; i += kLanes) {
      store(patch + run.to + i, from ? load(from + run.from + i, run.count - i) : Vec{});
    }
  }

  JAXRT_INLINE void gather(const Chunk& chunk, const float* x, const Pixel& pixel, const float* corner,
                           float* patch) const {
    if (corner) {
      for (const Run& run : chunk.runs) copy(corner, run, patch);
      return;
    }
    for (const Tap& tap : chunk.taps) {
      const int64_t source = conv_.window.source(pixel, tap.at);
      copy(source < 0 ? nullptr : x + source * conv_.channels, tap.channels, patch);
    }
  }

  void write(const Pixel* pixels, int count, int64_t group, int64_t strip, const float* sums) const {
    const Output output = conv_.output;  // A copy, which no store can alias.
    const int64_t channel = group * conv_.outputs + strip * kStrip;
    const int64_t width = std::min<int64_t>(kStrip, conv_.outputs - strip * kStrip);
    for (int p = 0; p < count; ++p) {
      const int64_t index = pixels[p].index;
      for (int c = 0; c < width; c += kLanes) output.write(index, channel + c, load(sums + p * kStrip + c), width - c);
    }
  }

  const Convolution& conv_;
  std::vector<Chunk> chunks_;
};

}  // namespace jaxrt
