// Copies, and functions applied to each element.
#pragma once

#include "machine/step.h"

namespace jaxrt::machine {

// out = f(x...), where each of x has a column stride of 0 or 1.
template <class F, class... Cursors>
JAXRT_INLINE void map_rows(const Step& step, F f, Cursor out, Cursors... x) {
  const int64_t rows = step.sizes[kRows], columns = step.sizes[kColumns];
  for (int64_t row = 0; row < rows; ++row, out.at += out.row, ((x.at += x.row), ...)) {
    int64_t i = 0;
    for (; i + kFloats <= columns; i += kFloats) {
      store(out.at + i, f(fetch(x.at + i * x.column, x.column, kFloats)...));
    }
    if (i < columns) store(out.at + i, f(fetch(x.at + i * x.column, x.column, columns - i)...), columns - i);
  }
}

template <Vec (*f)(Vec)> void map(const Step& step, Word** bases) {
  const Operand* operands = step.operands;
  map_rows(step, f, Cursor(operands[0], bases), Cursor(operands[1], bases));
}

template <Vec (*f)(Vec, Vec)> void map(const Step& step, Word** bases) {
  const Operand* operands = step.operands;
  map_rows(step, f, Cursor(operands[0], bases), Cursor(operands[1], bases), Cursor(operands[2], bases));
}

template <Vec (*f)(Vec, Vec, Vec)> void map(const Step& step, Word** bases) {
  const Operand* operands = step.operands;
  map_rows(step, f, Cursor(operands[0], bases), Cursor(operands[1], bases), Cursor(operands[2], bases),
           Cursor(operands[3], bases));
}

// A copy with any strides, one word at a time.
inline void shuffle(const Step& step, Word** bases) {
  const Cursor out(step.operands[0], bases), x(step.operands[1], bases);
  const int64_t rows = step.sizes[kRows], columns = step.sizes[kColumns];
  for (int64_t row = 0; row < rows; ++row) {
    Word* to = out.moved(row, 0).at;
    const Word* from = x.moved(row, 0).at;
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < columns; ++i) to[i * out.column] = from[i * x.column];
  }
}

}  // namespace jaxrt::machine
