// One instruction of the machine, as its kernels see it. Every element is a word: a float, an integer, or a
// boolean as 0 or 1.
#pragma once

#include "machine/words.h"

namespace jaxrt::machine {

// An instruction loops over four axes. The first two are summed over, and columns fill the vectors.
enum Axis { kTaps, kDepth, kRows, kColumns, kAxes };

// Where an instruction finds an element: at `offset` in `buffer`, plus its indices times the strides.
struct Operand {
  int32_t buffer;
  int32_t offset;
  int32_t strides[kAxes];
};

struct Step;

// `bases` has the address of each buffer.
using Kernel = void (*)(const Step& step, Word** bases);

struct Step {
  Kernel kernel;
  int32_t body;  // How many of the steps that follow belong to this one, if it is a loop or a branch.
  int32_t sizes[kAxes];
  Operand operands[4];  // The first is written, and the others are read.
};

// An operand during one run of its instruction.
struct Cursor {
  Word* at;
  int64_t tap, depth, row, column;

  JAXRT_INLINE Cursor(const Operand& operand, Word** bases)
      : at(bases[operand.buffer] + operand.offset),
        tap(operand.strides[kTaps]),
        depth(operand.strides[kDepth]),
        row(operand.strides[kRows]),
        column(operand.strides[kColumns]) {}

  JAXRT_INLINE Cursor moved(int64_t rows, int64_t columns) const {
    Cursor other = *this;
    other.at += rows * row + columns * column;
    return other;
  }
};

// The word at `from` in every element. No float arithmetic touches it, since it may be an integer.
JAXRT_INLINE Vec spread(const Word* from) { return Vec(Ints{} + read_as<Whole>(from)); }

// `count` elements of an operand whose column stride is 0 or 1.
JAXRT_INLINE Vec fetch(const Word* from, int64_t stride, int64_t count) {
  return stride ? load(from, count) : spread(from);
}

JAXRT_INLINE void run(const Step* step, const Step* end, Word** bases) {
  for (; step < end; step += 1 + step->body) step->kernel(*step, bases);
}

}  // namespace jaxrt::machine
