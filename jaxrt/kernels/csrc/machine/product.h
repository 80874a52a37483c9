// Sums of products: out = start + the sum of x * y along taps and depth, where `start` may be `out`.
//
// In a matrix product, x is the same in every column and y in every row. Without `kMatrix` both vary
// freely, as in a depthwise convolution.
#pragma once

#include <type_traits>

#include "machine/step.h"

namespace jaxrt::machine {

struct Product {
  Cursor out, start, x, y;
  int64_t taps, depth, rows;
};

// A block of results that stays in registers. With `kPartial` its one vector has only `count` columns.
template <bool kMatrix, int kHeight, int kWidth, bool kPartial>
JAXRT_INLINE void tile(const Product& p, int64_t row, int64_t column, int64_t count) {
  if (!kPartial) count = kLanes;
  Vec sums[kHeight][kWidth];
  JAXRT_UNROLL for (int r = 0; r < kHeight; ++r) {
    JAXRT_UNROLL for (int v = 0; v < kWidth; ++v) sums[r][v] = Vec{};
  }
  for (int64_t tap = 0; tap < p.taps; ++tap) {
    const float* x = p.x.at + tap * p.x.tap + row * p.x.row + (kMatrix ? 0 : column);
    const float* y = p.y.at + tap * p.y.tap + column + (kMatrix ? 0 : row * p.y.row);
    for (int64_t i = 0; i < p.depth; ++i, x += p.x.depth, y += p.y.depth) {
      JAXRT_UNROLL for (int r = 0; r < kHeight; ++r) {
        JAXRT_UNROLL for (int v = 0; v < kWidth; ++v) {
          const Vec left = kMatrix ? splat(x[r * p.x.row]) : load(x + r * p.x.row + v * kLanes, count);
          sums[r][v] += left * load(y + (kMatrix ? 0 : r * p.y.row) + v * kLanes, count);
        }
      }
    }
  }
  JAXRT_UNROLL for (int r = 0; r < kHeight; ++r) {
    JAXRT_UNROLL for (int v = 0; v < kWidth; ++v) {
      const Vec start = fetch(p.start.moved(row + r, column + v * kLanes).at, p.start.column, count);
      store(p.out.at + (row + r) * p.out.row + column + v * kLanes, sums[r][v] + start, count);
    }
  }
}

// The rows from `row` on, in tiles that get lower as the rows run out.
template <bool kMatrix, int kHeight, int kWidth, bool kPartial>
JAXRT_INLINE void strip(const Product& p, int64_t row, int64_t column, int64_t count) {
  for (; row + kHeight <= p.rows; row += kHeight) tile<kMatrix, kHeight, kWidth, kPartial>(p, row, column, count);
  if constexpr (kHeight > 1) strip<kMatrix, kHeight / 2, kWidth, kPartial>(p, row, column, count);
}

template <bool kMatrix> void product(const Step& step, float** bases) {
  const Operand* operands = step.operands;
  const Product p{{operands[0], bases}, {operands[1], bases}, {operands[2], bases}, {operands[3], bases},
                  step.sizes[kTaps],    step.sizes[kDepth],   step.sizes[kRows]};
  const int64_t columns = step.sizes[kColumns];
  int64_t column = 0;
  // The columns that whole strips of this width can cover.
  const auto cover = [&](auto height, auto width) __attribute__((always_inline)) {
    for (; column + width * kLanes <= columns; column += width * kLanes) {
      strip<kMatrix, height, width, false>(p, 0, column, kLanes);
    }
  };
  if constexpr (kMatrix) {
    // Fewer than eight sums at once would wait for each other.
    if (p.rows == 1) cover(std::integral_constant<int, 1>(), std::integral_constant<int, 8>());
    cover(std::integral_constant<int, kRegisters / 8>(), std::integral_constant<int, 4>());
    cover(std::integral_constant<int, 4>(), std::integral_constant<int, 2>());
  }
  cover(std::integral_constant<int, kMatrix ? 8 : 4>(), std::integral_constant<int, 1>());
  if (column < columns) strip<kMatrix, kMatrix ? 8 : 4, 1, true>(p, 0, column, columns - column);
}

}  // namespace jaxrt::machine
