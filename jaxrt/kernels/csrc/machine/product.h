// Sums of products: out = start + the sum of x * y along taps and depth, where `start` may be `out`.
#pragma once

#include <type_traits>

#include "machine/step.h"

namespace jaxrt::machine {

enum Form {
  kMatrix,     // x is the same in every column, and y in every row.
  kBatched,    // Each row has a y of its own.
  kDepthwise,  // And each column has an x of its own.
};

struct Product {
  Cursor out, start, x, y;
  int64_t taps, depth, rows;
};

// A block of results that stays in registers. With `kPartial` its one vector has only `count` columns.
template <Form kForm, int kHeight, int kWidth, bool kPartial>
JAXRT_INLINE void tile(const Product& p, int64_t row, int64_t column, int64_t count) {
  if (!kPartial) count = kFloats;
  Vec sums[kHeight][kWidth];
  JAXRT_UNROLL for (int r = 0; r < kHeight; ++r) {
    JAXRT_UNROLL for (int v = 0; v < kWidth; ++v) sums[r][v] = Vec{};
  }
  for (int64_t tap = 0; tap < p.taps; ++tap) {
    const Word* x = p.x.at + tap * p.x.tap + row * p.x.row + (kForm == kDepthwise ? column : 0);
    const Word* y = p.y.at + tap * p.y.tap + column + (kForm == kMatrix ? 0 : row * p.y.row);
    for (int64_t i = 0; i < p.depth; ++i, x += p.x.depth, y += p.y.depth) {
      JAXRT_UNROLL for (int r = 0; r < kHeight; ++r) {
        JAXRT_UNROLL for (int v = 0; v < kWidth; ++v) {
          const Vec left =
              kForm == kDepthwise ? load(x + r * p.x.row + v * kFloats, count) : splat(x[r * p.x.row]);
          sums[r][v] += left * load(y + (kForm == kMatrix ? 0 : r * p.y.row) + v * kFloats, count);
        }
      }
    }
  }
  JAXRT_UNROLL for (int r = 0; r < kHeight; ++r) {
    JAXRT_UNROLL for (int v = 0; v < kWidth; ++v) {
      const Vec start = fetch(p.start.moved(row + r, column + v * kFloats).at, p.start.column, count);
      store(p.out.at + (row + r) * p.out.row + column + v * kFloats, sums[r][v] + start, count);
    }
  }
}

// The rows from `row` on, in tiles that get lower as the rows run out.
template <Form kForm, int kHeight, int kWidth, bool kPartial>
JAXRT_INLINE void strip(const Product& p, int64_t row, int64_t column, int64_t count) {
  for (; row + kHeight <= p.rows; row += kHeight) tile<kForm, kHeight, kWidth, kPartial>(p, row, column, count);
  if constexpr (kHeight > 1) strip<kForm, kHeight / 2, kWidth, kPartial>(p, row, column, count);
}

template <Form kForm> void product(const Step& step, Word** bases) {
  const Operand* operands = step.operands;
  const Product p{{operands[0], bases}, {operands[1], bases}, {operands[2], bases}, {operands[3], bases},
                  step.sizes[kTaps],    step.sizes[kDepth],   step.sizes[kRows]};
  const int64_t columns = step.sizes[kColumns];
  constexpr int kTallest = kForm == kMatrix ? 8 : 4;
  int64_t column = 0;
  // The columns that whole strips of this width can cover.
  const auto cover = [&](auto height, auto width) JAXRT_INLINED {
    for (; column + width * kFloats <= columns; column += width * kFloats) {
      strip<kForm, height, width, false>(p, 0, column, kFloats);
    }
  };
  if constexpr (kForm == kMatrix) {
    // Fewer than eight sums at once would wait for each other.
    if (p.rows == 1) cover(std::integral_constant<int, 1>(), std::integral_constant<int, 8>());
    cover(std::integral_constant<int, kRegisters / 8>(), std::integral_constant<int, 4>());
    cover(std::integral_constant<int, 4>(), std::integral_constant<int, 2>());
  }
  cover(std::integral_constant<int, kTallest>(), std::integral_constant<int, 1>());
  if (column < columns) strip<kForm, kTallest, 1, true>(p, 0, column, columns - column);
}

// Sums along the columns too, which suits a matrix that is stored with its summed axis last.
inline void product_across(const Step& step, Word** bases) {
  const Cursor out(step.operands[0], bases), start(step.operands[1], bases);
  const Cursor x(step.operands[2], bases), y(step.operands[3], bases);
  const int64_t columns = step.sizes[kColumns];
  for (int64_t row = 0; row < step.sizes[kRows]; ++row) {
    Vec sum{};
    for (int64_t tap = 0; tap < step.sizes[kTaps]; ++tap) {
      for (int64_t i = 0; i < step.sizes[kDepth]; ++i) {
        const Word* left = x.at + row * x.row + tap * x.tap + i * x.depth;
        const Word* right = y.at + row * y.row + tap * y.tap + i * y.depth;
        int64_t c = 0;
        for (; c + kFloats <= columns; c += kFloats) sum += load(left + c) * load(right + c);
        if (c < columns) sum += load(left + c, columns - c) * load(right + c, columns - c);
      }
    }
    out.at[row * out.row] = start.at[row * start.row] + reduce_sum(sum);
  }
}

}  // namespace jaxrt::machine
