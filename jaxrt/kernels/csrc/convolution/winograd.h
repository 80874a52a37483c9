// A 3×3 convolution in tiles: of 4×4 outputs, with a quarter of the multiplications, or of 2×2, with four ninths.
//
// The weights are transformed as they are used. Stored that way they would be up to four times as large,
// and reading them would take longer than this does.
//
// A tile mixes its inputs, so a NaN or a huge value would spoil outputs that do not depend on it. In floats such
// a tile is left to the direct method. So is any whose results are not finite, which is all that bfloat16 asks.
#pragma once

#include "convolution/direct.h"
#include "convolution/transforms.h"

namespace jaxrt::windows::winograd {

template <class Tiling> int64_t count_tiles(const Window& window) {
  constexpr int kTile = Tiling::kTile;
  return window.images * ceil_div(window.axes[1].outputs, kTile) * ceil_div(window.axes[2].outputs, kTile);
}

inline bool applies(const Convolution& conv) {
  const Axis* axes = conv.window.axes;
  const auto fits = [](const Axis& axis) {
    const int64_t padding_after = axis.outputs + 2 - axis.padding - axis.inputs;
    return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1 && axis.spread == 1 && axis.inputs > 0 &&
           axis.padding <= 2 && padding_after <= 2;
  };
  const bool flat = axes[0].inputs == 1 && axes[0].outputs == 1 && axes[0].taps == 1 && axes[0].padding == 0;
  return conv.groups == 1 && conv.inputs <= 4096 && flat && fits(axes[1]) && fits(axes[2]);
}

// The time that tiles take, counted in multiply-adds of floats.
template <class Tiling> double cost(const Convolution& conv) {
  // A transform costs about as much as this many more tiles, inputs and outputs would.
  constexpr double kMoreTiles = 5, kMoreChannels = 10;
  constexpr double kSpan = Tiling::kTile + 2, kAtOnce = sizeof(float) / sizeof(typename Tiling::Element);
  // The widest vectors wait for the second cache, of which large tiles ask more.
  constexpr double kWaiting = Tiling::kTile == 4 && kFloats == 16 ? 1.12 : 1;
  return kWaiting * kSpan * kSpan / kAtOnce * (count_tiles<Tiling>(conv.window) + kMoreTiles) *
         (round_up(conv.inputs, kFloats) + kAtOnce * kMoreChannels) * (conv.outputs + kMoreChannels);
}

// Some tiles, for some strips of output channels.
template <class Tiling> class Task {
  using Element = typename Tiling::Element;
  static constexpr bool kPaired = std::is_same_v<Element, BFloat16>;

 public:
  static constexpr int kTile = Tiling::kTile, kSpan = kTile + 2, kPoints = kSpan * kSpan;
  static constexpr int kMostTiles = kTile == 2 ? 60 : 48;
  // The input channels whose weights are transformed together, and the floats that they take.
  static constexpr int kChunk = 64, kChannels = kChunk << kPaired;

  // The floats that a task of that size works in.
  static int64_t room(const Convolution& conv, const Direct& direct, int64_t tiles, int64_t strips) {
    const int64_t inputs = ceil_div(conv.inputs, kChannels) * (tiles * kChunk + kSkew), sums = tiles * kStrip + kSkew;
    return kSortedRoom + kPoints * (kWeightStride + sums + inputs) + round_up(conv.inputs, kPanel) +
           direct.room(Direct::kMostPixels, strips);
  }

  Task(const Convolution& conv, const Direct& direct, Range tiles, float* room)
      : conv_(conv), direct_(direct), tiles_(tiles), chunks_(ceil_div(conv.inputs, kChannels)),
        input_stride_(tiles.size() * kChunk + kSkew), sum_stride_(tiles.size() * kStrip + kSkew),
        sorted_(*reinterpret_cast<Sorted*>(room)) {
    weights_ = room + kSortedRoom;
    sums_ = weights_ + kPoints * kWeightStride;
    inputs_ = sums_ + kPoints * sum_stride_;
    zeros_ = inputs_ + kPoints * chunks_ * input_stride_;
    patches_ = zeros_ + round_up(conv.inputs, kPanel);
  }

  // Transforms the inputs. They stay in the room, for any task of the same tiles.
  void prepare() {
    std::fill_n(zeros_, conv_.inputs, 0.0f);
    auto& [even, uneven, evens, unevens] = sorted_;
    evens = unevens = 0;
    Tile tile = locate(tiles_.begin);
    for (int64_t left = tiles_.size(); left > 0; --left, tile = after(tile)) {
      (transform_inputs(tile, evens) ? even[evens++] : uneven[unevens++]) = tile;
    }
  }

  void run(Range strips) const {
    compute_directly(sorted_.uneven, sorted_.unevens, strips);
    for (int64_t strip = strips.begin; sorted_.evens > 0 && strip < strips.end; ++strip) {
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) multiply_chunk(strip, chunk, sorted_.evens);
      Tile spoiled[kMostTiles];
      int count = 0;
      for (int slot = 0; slot < sorted_.evens; ++slot) {
        if (!write(sorted_.even[slot], slot, strip)) spoiled[count++] = sorted_.even[slot];
      }
      compute_directly(spoiled, count, {strip, strip + 1});
    }
  }

 private:
  static constexpr int kSkew = 16;  // Keeps the points out of one set of the cache.
  static constexpr int kWeightStride = kChunk * kStrip + kSkew;
  // Memory keeps up only if it is asked evenly. So many taps of the next weights are fetched during the
  // transform, and the others during the products.
  static constexpr int kEarlyTaps = kTile == 2 ? 1 : 5;
  // A tile's sum of squares may be this many times that of a pixel. On even data it is kPoints times.
  static constexpr float kMostContrast = 2048;

  struct Tile {
    Pixel corner;
    int height, width;
  };

  struct Sorted {
    Tile even[kMostTiles], uneven[kMostTiles];
    int evens, unevens;
  };
  static constexpr int kSortedRoom = round_up(ceil_div(sizeof(Sorted), sizeof(float)), kPanel);

  Tile at(int64_t image, int64_t h, int64_t w) const {
    const int64_t height = conv_.window.axes[1].outputs, width = conv_.window.axes[2].outputs;
    return {{(image * height + h) * width + w, image, {0, h, w}},
            int(std::min<int64_t>(kTile, height - h)), int(std::min<int64_t>(kTile, width - w))};
  }

  Tile locate(int64_t tile) const {
    const int64_t down = ceil_div(conv_.window.axes[1].outputs, kTile);
    const int64_t across = ceil_div(conv_.window.axes[2].outputs, kTile);
    return at(tile / across / down, tile / across % down * kTile, tile % across * kTile);
  }

  Tile after(const Tile& tile) const {
    const int64_t image = tile.corner.image, h = tile.corner.at[1], w = tile.corner.at[2];
    if (w + kTile < conv_.window.axes[2].outputs) return at(image, h, w + kTile);
    return h + kTile < conv_.window.axes[1].outputs ? at(image, h + kTile, 0) : at(image + 1, 0, 0);
  }

  // Fills a slot of `inputs_`. False if the tile's values are too uneven in size, or not finite.
  bool transform_inputs(const Tile& tile, int slot) const {
    const Axis &rows = conv_.window.axes[1], &columns = conv_.window.axes[2];
    const int64_t top = tile.corner.at[1], left = tile.corner.at[2], channels = conv_.inputs, stride = input_stride_;
    const float* from[kSpan][kSpan];
    for (int i = 0; i < kSpan; ++i) {
      for (int j = 0; j < kSpan; ++j) {
        const int64_t h = top + i - rows.padding, w = left + j - columns.padding;
        const bool inside = Range{0, rows.inputs}.holds(h) && Range{0, columns.inputs}.holds(w);
        from[i][j] = inside ? conv_.x + conv_.window.input(tile.corner.image, 0, h, w) * channels : zeros_;
      }
    }
    Vec squares[kSpan] = {};
    const auto transform = [&](int64_t c, int64_t count) JAXRT_INLINED {
      float* to = inputs_ + c / kChannels * kPoints * stride + slot * kChunk + (c % kChannels >> kPaired);
      Line<kSpan> half[kSpan];
      JAXRT_UNROLL for (int i = 0; i < kSpan; ++i) {
        Line<kSpan> d;
        JAXRT_UNROLL for (int j = 0; j < kSpan; ++j) d[j] = load(from[i][j] + c, count), squares[j] += d[j] * d[j];
        half[i] = Tiling::from_inputs(d);
      }
      JAXRT_UNROLL for (int j = 0; j < kSpan; ++j) {
        const Line<kSpan> v = Tiling::from_inputs(column(half, j));
        JAXRT_UNROLL for (int i = 0; i < kSpan; ++i) store(reinterpret_cast<Element*>(to), v[i]), to += stride;
      }
    };
    int64_t c = 0;
    for (; c + kFloats <= channels; c += kFloats) transform(c, kFloats);
    if (c < channels) transform(c, channels - c);
    if (kPaired) return true;

    // Each output's window holds one of the four middle pixels, or the nearest one inside the image.
    const float total = sum_of(squares);
    const int64_t last_row = rows.inputs - 1 + rows.padding - top;
    const int64_t last_column = columns.inputs - 1 + columns.padding - left;
    for (int64_t i : {kTile / 2, kTile / 2 + 1}) {
      for (int64_t j : {kTile / 2, kTile / 2 + 1}) {
        const float* pixel = from[std::min(i, last_row)][std::min(j, last_column)];
        if (!(total - kMostContrast * sum_of_squares(pixel, channels) <= 0)) return false;
      }
    }
    return true;
  }

  template <size_t kCount> JAXRT_INLINE static float sum_of(const Vec (&parts)[kCount]) {
    Vec sum = parts[0];
    JAXRT_UNROLL for (size_t i = 1; i < kCount; ++i) sum += parts[i];
    return reduce_sum(sum);
  }

  static float sum_of_squares(const float* values, int64_t count) {
    Vec sum = {};
    for (int64_t i = 0; i < count; i += kFloats) {
      const Vec x = load(values + i, count - i);
      sum += x * x;
    }
    return reduce_sum(sum);
  }

  Range channels(int64_t chunk) const { return {chunk * kChannels, std::min(conv_.inputs, (chunk + 1) * kChannels)}; }

  // Calls put(point, value...) with the transforms of some filters. Each has the taps tap(0) to tap(8).
  template <class Put, class... Tap> JAXRT_INLINE static void transform_filters(Put put, Tap... tap) {
    const auto across = [](auto tap) JAXRT_INLINED {
      std::array<Line<kSpan>, 3> half;
      JAXRT_UNROLL for (int i = 0; i < 3; ++i) half[i] = Tiling::from_taps(tap(3 * i), tap(3 * i + 1), tap(3 * i + 2));
      return half;
    };
    const auto down = [&](const auto&... half) JAXRT_INLINED {
      JAXRT_UNROLL for (int j = 0; j < kSpan; ++j) {
        JAXRT_UNROLL for (int i = 0; i < kSpan; ++i) {
          put(j * kSpan + i, Tiling::from_taps(half[0][j], half[1][j], half[2][j])[i]...);
        }
      }
    };
    down(across(tap)...);
  }

  // Fills `weights_` for a strip and some input channels, and returns its first point. Fetches some of `next`.
  Strip transform_weights(int64_t strip, Range rows, const Strip next) const {
    const Strip taps = conv_.strip(0, strip, rows);
    const int64_t inputs = conv_.inputs, depth = rows.size() >> kPaired;
    for (int64_t panel = 0; panel < taps.panels; ++panel) {
      const float* from = taps.data + panel * taps.stride;
      float* to = weights_ + panel * kChunk * kPanel;
      const float* ahead = next.data + std::min(panel, next.panels - 1) * next.stride;
      const auto fetch = [&, tap = conv_.stored(inputs) * kPanel](int64_t offset) JAXRT_INLINED {
        JAXRT_UNROLL for (int i = 0; i < kEarlyTaps; ++i) __builtin_prefetch(ahead + offset + i * tap, 0, 2);
      };
      const auto put = [&](int point, auto... u) JAXRT_INLINED {
        store(reinterpret_cast<Element*>(to + point * kWeightStride), u...);
      };
      if constexpr (kPaired) {
        const auto* halves = reinterpret_cast<const BFloat16*>(from);
        for (int64_t row = 0; row < depth; ++row, halves += 2 * kPanel, to += kPanel) {
          fetch(row * kPanel);
          transform_filters(put, [=](int tap) JAXRT_INLINED { return load(halves + tap * inputs * kPanel); },
                            [=](int tap) JAXRT_INLINED { return load(halves + (tap * inputs + 1) * kPanel); });
        }
      } else if (conv_.narrow()) {
        for (int64_t i = 0; i < depth * kPanel; i += kFloats, to += kFloats) {
          fetch(i / 2);
          transform_filters(put, [=](int tap) JAXRT_INLINED {
            const uint64_t row = tap * inputs + i / kPanel;
            return widen(load(from + row / 2 * kPanel + i % kPanel), row % 2);
          });
        }
      } else {
        for (int64_t i = 0; i < depth * kPanel; i += kFloats, to += kFloats) {
          fetch(i);
          transform_filters(put, [=](int tap) JAXRT_INLINED { return load(from + i + tap * inputs * kPanel); });
        }
      }
    }
    return {weights_, taps.panels, depth, kChunk * kPanel};
  }

  void multiply_chunk(int64_t strip, int64_t chunk, int tiles) const {
    const Strip next = chunk + 1 < chunks_ ? conv_.strip(0, strip, channels(chunk + 1))
                                           : conv_.strip(0, (strip + 1) % conv_.strips(), channels(0));
    Strip weights = transform_weights(strip, channels(chunk), next);
    for (int point = 0; point < kPoints; ++point, weights.data += kWeightStride) {
      // Each point prefetches a part of one tap.
      constexpr int kParts = kPoints / (9 - kEarlyTaps);
      const int64_t part = ceil_div(next.depth, kParts), tap = kEarlyTaps + point / kParts;
      const int64_t row = conv_.stored(tap * conv_.inputs) + point % kParts * part;
      multiply<kChunk, kPaired>(inputs_ + (chunk * kPoints + point) * input_stride_, tiles, weights,
                                sums_ + point * sum_stride_, chunk > 0,
                                {next.data + row * kPanel, next.panels, part, next.stride}, [](int, int) {});
    }
  }

  // Turns a slot of `sums_` into outputs. False if one of them is not finite.
  bool write(const Tile tile, int slot, int64_t strip) const {
    const Output output = conv_.output;  // A copy, which no store can alias.
    const int64_t width = conv_.window.axes[2].outputs, stride = sum_stride_;
    const int64_t first = strip * kStrip, count = std::min<int64_t>(kStrip, conv_.outputs - first);
    Vec poison[kTile] = {};
    for (int64_t c = 0; c < count; c += kFloats) {
      const float* from = sums_ + slot * kStrip + c;
      Line<kTile> half[kSpan];
      JAXRT_UNROLL for (int j = 0; j < kSpan; ++j) {
        Line<kSpan> m;
        JAXRT_UNROLL for (int i = 0; i < kSpan; ++i) m[i] = load(from), from += stride;
        half[j] = Tiling::restore(m);
      }
      for (int i = 0; i < tile.height; ++i) {
        const auto y = Tiling::restore(column(half, i));
        JAXRT_UNROLL for (int j = 0; j < kTile; ++j) {
          poison[j] += 0.0f * y[j];
          if (j < tile.width) output.write(tile.corner.index + i * width + j, first + c, y[j], count - c);
        }
      }
    }
    return sum_of(poison) == 0;
  }

  void compute_directly(const Tile* tiles, int count, Range strips) const {
    constexpr int kAtOnce = Direct::kMostPixels / (kTile * kTile);
    for (int first = 0; first < count; first += kAtOnce) {
      Range lines[kAtOnce * kTile], *end = lines;
      for (const Tile* tile = tiles + first; tile != tiles + std::min(count, first + kAtOnce); ++tile) {
        for (int i = 0; i < tile->height; ++i) {
          const int64_t begin = tile->corner.index + i * conv_.window.axes[2].outputs;
          *end++ = {begin, begin + tile->width};
        }
      }
      direct_.compute({lines, end - lines}, 0, strips, patches_);
    }
  }

  const Convolution& conv_;
  const Direct& direct_;
  const Range tiles_;
  const int64_t chunks_, input_stride_, sum_stride_;
  Sorted& sorted_;
  float* weights_;  // [points, panels, kChunk, kPanel]
  float* inputs_;   // [chunks, points, tiles, kChunk]
  float* sums_;     // [points, tiles, kStrip]
  float* zeros_;    // One pixel of padding.
  float* patches_;  // The room of the direct method.
};

template <class Tiling> void run(const Call& call, const Convolution& conv, const Direct& direct) {
  using Task = Task<Tiling>;
  const int64_t tiles = count_tiles<Tiling>(conv.window), strips = conv.strips();
  const int64_t threads = threads_for(call, double(tiles) * Task::kPoints * conv.inputs * conv.outputs);
  Grid grid = Grid::choose(tiles, Task::kMostTiles, strips, strips, threads);
  // A thread keeps its inputs from task to task, so small tasks cost nothing until one helps a slower thread.
  if (threads > 1 && strips >= 4 * grid.strip_parts) grid.strip_parts = strips;
  const int64_t floats = Task::room(conv, direct, ceil_div(tiles, grid.row_parts), ceil_div(strips, grid.strip_parts));
  call.parallel(grid.tasks(), 4 * floats, [&](int64_t i, Worker& worker) {
    Task task(conv, direct, grid.rows(tiles, i), reinterpret_cast<float*>(worker.memory));
    if (worker.previous < 0 || worker.previous / grid.strip_parts != i / grid.strip_parts) task.prepare();
    task.run(grid.strips(strips, i));
  });
}

}  // namespace jaxrt::windows::winograd
