// The inner loops of a product: a few rows of x times one panel of a packed matrix.
#pragma once

#include <array>
#include <type_traits>
#include <utility>

#include "bfloat16.h"
#include "product/panel.h"

namespace jaxrt::products {

// A tile of x is stored as [chunks, rows, kChunk].
inline constexpr int kTileRows = kFloats == 16 ? 12 : kFloats * kRegisters == 128 ? 6 : 4;
// So few rows have registers for the sums of a whole panel, and some to spare.
inline constexpr int kFewRows = kRegisters / 2 / kPanelVectors;

// More rows take a panel in several passes, each over a strip of this many vectors.
constexpr int strip_vectors(int rows) {
  int vectors = kPanelVectors;
  while (rows > 1 && (rows + 1) * vectors >= kRegisters) vectors /= 2;
  return vectors;
}

constexpr int passes(int rows) { return kPanelVectors / strip_vectors(rows); }

// Passes cover only the first `columns` of a panel, and take turns on `slab` chunks at a time.
struct Cut {
  int64_t slab;
  int columns;
};

// Memory to fetch while computing: `lines` cache lines for each chunk.
struct Prefetch {
  const char* next;
  int lines;

  JAXRT_INLINE void step() {
    for (int i = 0; i < lines; ++i, next += 64) __builtin_prefetch(next, 0, 2);
  }
};

// A vector of a strip's row, at the depth `odd` past the even depth that `w` points to.
template <class W> JAXRT_INLINE Vec load_weights(const W* w, int odd, int v) {
  if constexpr (std::is_same_v<W, BFloat16>) {
    const Bits pairs = read_as<Bits>(w + v * 2 * kFloats);
    return Vec(odd ? pairs & 0xffff0000u : pairs << 16);
  } else {
    return load(w + odd * kPanel + v * kFloats);
  }
}

// With few sums, one chain of them would wait on the latency of each.
template <int kRows> struct Sums {
  static constexpr int kVectors = strip_vectors(kRows), kChains = kRows * kVectors <= 4 ? 2 : 1;
  Vec chains[kChains][kRows][kVectors] = {};

  JAXRT_INLINE Vec* at(int turn, int row) { return chains[turn % kChains][row]; }

  JAXRT_INLINE void resume(const float* from) {
    static_assert(kChains == 1);
    JAXRT_UNROLL for (int r = 0; r < kRows; ++r) {
      JAXRT_UNROLL for (int v = 0; v < kVectors; ++v) at(0, r)[v] = load(from + r * kPanel + v * kFloats);
    }
  }

  JAXRT_INLINE void write(float* out) {
    JAXRT_UNROLL for (int r = 0; r < kRows; ++r) {
      JAXRT_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(out + r * kPanel + v * kFloats, kChains == 1 ? at(0, r)[v] : at(0, r)[v] + at(1, r)[v]);
      }
    }
  }
};

// Writes the sums of a strip over some chunks to `out`. If there are several passes, they go on from `before`.
// Inlined in the loop over passes, this would lose registers.
template <int kRows, class X, class W>
__attribute__((noinline)) void multiply_strip(const X* x, const W* w, int64_t chunks, Prefetch ahead,
                                              const float* before, float* out) {
  constexpr int kVectors = strip_vectors(kRows);
  Sums<kRows> sums;
  if constexpr (passes(kRows) > 1) sums.resume(before);
  for (int64_t chunk = 0; chunk < chunks; ++chunk, x += kRows * kChunk) {
    ahead.step();
    _Pragma("GCC unroll 1") for (int k = 0; k < kChunk; k += 4, w += 4 * kPanel) {
      if constexpr (std::is_same_v<X, BFloat16>) {
        static_assert(kVectors == 2);
        JAXRT_UNROLL for (int pair = 0; pair < 2; ++pair) {
          const Bits left = read_as<Bits>(w + pair * 2 * kPanel),
                     right = read_as<Bits>(w + (pair * 2 + 1) * kPanel);
          JAXRT_UNROLL for (int r = 0; r < kRows; ++r) {
            const Bits a = Bits{} + read_as<uint32_t>(x + r * kChunk + k + 2 * pair);
            Vec* sum = sums.at(pair, r);
            sum[0] = add_pair_products(sum[0], a, left);
            sum[1] = add_pair_products(sum[1], a, right);
          }
        }
      } else {
        JAXRT_UNROLL for (int step = 0; step < 4; ++step) {
          const W* even = w + step / 2 * 2 * kPanel;
          Vec weights[kVectors];
          JAXRT_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = load_weights(even, step % 2, v);
          JAXRT_UNROLL for (int r = 0; r < kRows; ++r) {
            const Vec a = splat(x[r * kChunk + k + step]);
            JAXRT_UNROLL for (int v = 0; v < kVectors; ++v) settle(sums.at(step, r)[v] += a * weights[v]);
          }
          // Keeps the compiler from loading the next step early, into registers that are not there.
          JAXRT_BARRIER;
        }
      }
    }
  }
  sums.write(out);
}

alignas(64) inline constexpr float kNoSums[kTileRows * kPanel] = {};

// Writes the [kRows, kPanel] product to `out`.
template <int kRows, class X, class W>
void multiply_tile(const X* x, const W* w, int64_t chunks, Cut cut, Prefetch ahead, float* out) {
  constexpr int kPasses = passes(kRows), kPair = std::is_same_v<W, BFloat16> ? 2 : 1;
  if constexpr (kPasses == 1) return multiply_strip<kRows>(x, w, chunks, ahead, kNoSums, out);
  ahead.lines /= kPasses;
  for (int64_t chunk = 0; chunk < chunks; chunk += cut.slab) {
    const int64_t count = std::min<int64_t>(cut.slab, chunks - chunk);
    for (int column = 0; column < cut.columns; column += kPanel / kPasses, ahead.next += count * ahead.lines * 64) {
      multiply_strip<kRows>(x + chunk * kRows * kChunk, w + chunk * kChunkSize + column * kPair, count, ahead,
                            chunk == 0 ? kNoSums : out + column, out + column);
    }
  }
}

// The same sums in the same order, for few rows. Each word is read once, and is never stored when expanded.
template <int kRows, class X, class Reader>
void multiply_few(const X* x, Reader panel, int64_t chunks, Prefetch ahead, float* out) {
  static_assert(passes(kRows) == 1);
  Sums<kRows> sums;
  for (int64_t chunk = 0; chunk < chunks; ++chunk, x += kRows * kChunk) {
    ahead.step();
    panel.read([&](int row, int v, Bits pairs) JAXRT_INLINED {
      JAXRT_UNROLL for (int r = 0; r < kRows; ++r) {
        const X* pair = x + r * kChunk + 2 * row;
        if constexpr (std::is_same_v<X, BFloat16>) {
          Vec& sum = sums.at(row, r)[v];
          sum = add_pair_products(sum, Bits{} + read_as<uint32_t>(pair), pairs);
        } else {
          sums.at(0, r)[v] += splat(pair[0]) * Vec(pairs << 16);
          sums.at(1, r)[v] += splat(pair[1]) * Vec(pairs & 0xffff0000u);
        }
      }
    });
  }
  sums.write(out);
}

// `panel` points to the data of a plain one, and to the reader of a compact one.
using Tile = void (*)(const void* x, const void* panel, int64_t chunks, Cut cut, Prefetch ahead, float* out);
using Tiles = std::array<Tile, kTileRows>;

template <int kRows, class X, class W>
void tile(const void* rows, const void* panel, int64_t chunks, Cut cut, Prefetch ahead, float* out) {
  const X* x = static_cast<const X*>(rows);
  if constexpr (std::is_same_v<W, CompactReader>) {
    multiply_few<kRows>(x, *static_cast<const CompactReader*>(panel), chunks, ahead, out);
  } else if constexpr (std::is_same_v<W, BFloat16> && kRows <= kFewRows) {
    multiply_few<kRows>(x, PairReader(panel), chunks, ahead, out);
  } else {
    multiply_tile<kRows>(x, static_cast<const W*>(panel), chunks, cut, ahead, out);
  }
}

template <class X, class W, int... kIndex> constexpr Tiles make_tiles(std::integer_sequence<int, kIndex...>) {
  return {tile<kIndex + 1, X, W>...};
}

// The loop for each number of rows, from 1 up. A compact panel has them only for few.
template <class X, class W> inline constexpr Tiles kTiles = make_tiles<X, W>(
    std::make_integer_sequence<int, std::is_same_v<W, CompactReader> ? kFewRows : kTileRows>());

// Stores `rows` rows of x as one tile, and if `kRound` with the precision of bfloat16.
template <bool kRound, class X> void pack_tile(const float* x, int64_t rows, int64_t depth, X* tile) {
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t k = 0; k < round_up(depth, kChunk); k += kFloats) {
      const Vec values = load(x + r * depth + k, depth - k);
      store(tile + (k / kChunk * rows + r) * kChunk + k % kChunk, kRound ? round_to_bfloat16(values) : values);
    }
  }
}

}  // namespace jaxrt::products
