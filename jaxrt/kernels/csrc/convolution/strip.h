// The matrix product inside both kinds of convolution: some rows, times a strip of output channels.
#pragma once

#include <array>
#include <utility>

#include "amx.h"
#include "bfloat16.h"
#include "call.h"

namespace jaxrt::windows {

// Weights are stored in panels of this many output channels, whatever the instruction set.
inline constexpr int kPanel = 16;
inline constexpr int kStripPanels = kFloats == kPanel ? 2 : 1;
inline constexpr int kStrip = kStripPanels * kPanel;
// The rows whose sums fit in registers, beside a row of weights and one input.
inline constexpr int kRows = std::min(12, (kRegisters - 1) / (kStrip / kFloats) - 1);

// Weights [panels, depth, kPanel], with the panels `stride` apart. Each is a float, or a pair of bfloat16.
struct Strip {
  const float* data;
  int64_t panels, depth, stride;
};

// The first or the second bfloat16 of each pair.
JAXRT_INLINE Vec widen(Vec pairs, bool second) { return Vec(Bits(pairs) << (second ? 0 : 16) & 0xffff0000u); }

// Writes a strip of pairs as floats, and returns the first `depth` rows of those.
inline Strip widen(const Strip pairs, int64_t depth, float* room) {
  float* to = room;
  for (int64_t panel = 0; panel < pairs.panels; ++panel) {
    const float* from = pairs.data + panel * pairs.stride;
    for (int64_t row = 0; row < pairs.depth; ++row, from += kPanel, to += 2 * kPanel) {
      JAXRT_UNROLL for (int c = 0; c < kPanel; c += kFloats) {
        const Vec both = load(from + c);
        store(to + c, widen(both, false)), store(to + kPanel + c, widen(both, true));
      }
    }
  }
  return {room, pairs.panels, depth, 2 * pairs.depth * kPanel};
}

namespace strip_detail {

// Large weights come from main memory, which keeps up only if it is asked early and evenly.
// So each step also prefetches from `next`, and moves on by `pace` floats.
template <int kStride, bool kPaired, int kPanels, int kCount>
void multiply_rows(const float* rows, const Strip& strip, float* sums, bool add, const Strip& next, int64_t pace) {
  constexpr int kPerPanel = kPanel / kFloats, kVectors = kPanels * kPerPanel;
  Vec sum[kCount][kVectors] = {};
  const float *weights = strip.data, *ahead = next.data;
  const int64_t stride = strip.stride, next_stride = next.panels > 1 ? next.stride : 0;
  for (const float* end = rows + strip.depth; rows != end; ++rows, weights += kPanel, ahead += pace) {
    Vec w[kVectors];
    JAXRT_UNROLL for (int v = 0; v < kVectors; ++v) {
      w[v] = load(weights + v / kPerPanel * stride + v % kPerPanel * kFloats);
    }
    JAXRT_UNROLL for (int p = 0; p < kPanels; ++p) __builtin_prefetch(ahead + p * next_stride, 0, 2);
    JAXRT_UNROLL for (int r = 0; r < kCount; ++r) {
      if constexpr (kPaired) {
        const Bits x = Bits{} + read_as<uint32_t>(rows + r * kStride);
        JAXRT_UNROLL for (int v = 0; v < kVectors; ++v) sum[r][v] = add_pair_products(sum[r][v], x, Bits(w[v]));
      } else {
        const Vec x = splat(rows[r * kStride]);
        JAXRT_UNROLL for (int v = 0; v < kVectors; ++v) sum[r][v] += x * w[v];
      }
    }
  }
  JAXRT_UNROLL for (int r = 0; r < kCount; ++r) {
    JAXRT_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* to = sums + r * kStrip + v * kFloats;
      store(to, add ? load(to) + sum[r][v] : sum[r][v]);
    }
  }
}

template <int kStride, bool kPaired, int kPanels, int... kCounts>
constexpr auto by_count(std::integer_sequence<int, kCounts...>) {
  return std::array{multiply_rows<kStride, kPaired, kPanels, kCounts + 1>...};
}

}  // namespace strip_detail

// Sets sums[count, kStrip] to rows[count, depth] @ strip, or adds that. The rows are kStride apart.
// Calls done(first, count) as rows are finished, and brings `next` into the cache meanwhile.
// If `kPaired`, each element of both sides is a pair of bfloat16.
template <int kStride, bool kPaired = false, class Done>
JAXRT_INLINE void multiply(const float* rows, int count, const Strip& strip, float* sums, bool add, Strip next,
                           const Done& done) {
  static constexpr auto kCounts = std::make_integer_sequence<int, kRows>();
  static constexpr auto kNarrow = strip_detail::by_count<kStride, kPaired, 1>(kCounts);
  static constexpr auto kWide = strip_detail::by_count<kStride, kPaired, kStripPanels>(kCounts);
  const auto& by_size = strip.panels == 1 ? kNarrow : kWide;
  // Even blocks, since a last one of a row or two would wait on its own sums.
  const int blocks = ceil_div(count, kRows), least = count / blocks, longer = count % blocks;
  const int pace = ceil_div(next.depth * kPanel, blocks * strip.depth);
  for (int block = 0, first = 0; block < blocks; ++block) {
    const int size = least + (block < longer);
    by_size[size - 1](rows + first * kStride, strip, sums + first * kStrip, add, next, pace);
    done(first, size);
    first += size;
    next.data += pace * strip.depth;
  }
}

// The same for pairs, on the matrix unit. `rows` and `sums` must have room for whole halves of a block.
template <int kStride, class Done>
JAXRT_INLINE void multiply_blocks(const float* rows, int count, const Strip& strip, float* sums, bool add, Strip next,
                                  const Done& done) {
  const auto bytes = [](const float* data) { return reinterpret_cast<const char*>(data); };
  const float* right = strip.data + (strip.panels > 1 ? strip.stride : 0);
  const int lines = ceil_div(next.depth, ceil_div(count, amx::kBlock) * ceil_div(strip.depth, amx::kHalf));
  const auto fetch = [&] {
    for (int line = 0; line < lines; ++line, next.data += kPanel) {
      __builtin_prefetch(next.data, 0, 2), __builtin_prefetch(next.data + next.stride, 0, 2);
    }
  };
  for (int first = 0; first < count; first += amx::kBlock) {
    const int size = std::min(amx::kBlock, count - first);
    amx::multiply({bytes(rows + first * kStride), size, 4 * kStride, 64},
                  {bytes(strip.data), bytes(right), strip.depth, 64}, sums + first * kStrip, add, fetch);
    done(first, size);
  }
}

}  // namespace jaxrt::windows
