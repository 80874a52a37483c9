// Reductions. Both compute out = f(start, every x along taps and depth), where `start` may be `out`.
#pragma once

#include "machine/step.h"

namespace jaxrt::machine {

// Keeps the columns.
template <Vec (*f)(Vec, Vec)> void reduce_down(const Step& step, Word** bases) {
  const Cursor out(step.operands[0], bases), start(step.operands[1], bases), x(step.operands[2], bases);
  for (int64_t row = 0; row < step.sizes[kRows]; ++row) {
    for (int64_t column = 0; column < step.sizes[kColumns]; column += kFloats) {
      const int64_t count = step.sizes[kColumns] - column;
      Vec total = fetch(start.moved(row, column).at, start.column, count);
      for (int64_t tap = 0; tap < step.sizes[kTaps]; ++tap) {
        const Word* from = x.moved(row, column).at + tap * x.tap;
        for (int64_t i = 0; i < step.sizes[kDepth]; ++i) total = f(total, load(from + i * x.depth, count));
      }
      store(out.moved(row, column).at, total, count);
    }
  }
}

// Reduces the columns too. The last operand is the value that `f` ignores.
template <Vec (*f)(Vec, Vec)> void reduce_across(const Step& step, Word** bases) {
  const Cursor out(step.operands[0], bases), start(step.operands[1], bases), x(step.operands[2], bases);
  const Vec identity = spread(Cursor(step.operands[3], bases).at);
  const int32_t rest = step.sizes[kColumns] % kFloats, whole = step.sizes[kColumns] - rest;
  for (int64_t row = 0; row < step.sizes[kRows]; ++row) {
    Vec total = identity;
    for (int64_t tap = 0; tap < step.sizes[kTaps]; ++tap) {
      for (int64_t i = 0; i < step.sizes[kDepth]; ++i) {
        const Word* from = x.moved(row, 0).at + tap * x.tap + i * x.depth;
        for (int64_t column = 0; column < whole; column += kFloats) total = f(total, load(from + column));
        if (rest) total = f(total, element_numbers() < rest ? load(from + whole, rest) : identity);
      }
    }
    const Word combined = reduce(total, f);
    out.at[row * out.row] = f(spread(start.at + row * start.row), spread(&combined))[0];
  }
}

}  // namespace jaxrt::machine
