// Loops, branches, and addresses that are only known while running.
#pragma once

#include <algorithm>

#include "machine/step.h"

namespace jaxrt::machine {

// Runs its body once for each row, with the row's number in its operand.
inline void repeat(const Step& step, Word** bases) {
  Word* counter = Cursor(step.operands[0], bases).at;
  for (Whole row = 0; row < step.sizes[kRows]; ++row) {
    std::memcpy(counter, &row, sizeof row);
    run(&step + 1, &step + 1 + step.body, bases);
  }
}

// Runs its body for as long as its operand is not 0. It writes nothing.
inline void as_long_as(const Step& step, Word** bases) {
  const Word* going = Cursor(step.operands[0], bases).at;
  while (read_as<Whole>(going)) run(&step + 1, &step + 1 + step.body, bases);
}

// Runs its body if its operands are equal. It writes nothing.
inline void when(const Step& step, Word** bases) {
  const Cursor a(step.operands[0], bases), b(step.operands[1], bases);
  if (read_as<Whole>(a.at) == read_as<Whole>(b.at)) run(&step + 1, &step + 1 + step.body, bases);
}

// Makes the first operand's buffer a window onto one row of the second. The third gives the row, which
// is clamped, as XLA clamps the start of a dynamic slice.
inline void seek(const Step& step, Word** bases) {
  const Cursor rows(step.operands[1], bases), index(step.operands[2], bases);
  const Whole row = std::clamp<Whole>(read_as<Whole>(index.at), 0, step.sizes[kRows] - 1);
  bases[step.operands[0].buffer] = rows.moved(row, 0).at;
}

}  // namespace jaxrt::machine
