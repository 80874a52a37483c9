// Sorting, in two parts. Each reads a row of x along its depth, at positions that it first brings into range.
#pragma once

#include <algorithm>

#include "machine/step.h"

namespace jaxrt::machine {

inline Whole entry(const Step& step, const Word* row, int64_t stride, Whole position) {
  return read_as<Whole>(row + std::clamp<Whole>(position, 0, step.sizes[kDepth] - 1) * stride);
}

inline void set(Word* to, Whole value) { std::memcpy(to, &value, sizeof value); }

// The positions of the least integers of x, in rising order, and of equal ones the earlier first.
inline void order(const Step& step, Word** bases) {
  const Cursor out(step.operands[0], bases), x(step.operands[1], bases);
  const int64_t length = step.sizes[kDepth], count = std::min<int64_t>(step.sizes[kColumns], length);
  for (int64_t row = 0; row < step.sizes[kRows]; ++row) {
    // The positions so far are a heap, with the one that comes last on top.
    Word* heap = out.moved(row, 0).at;
    const auto at = [=](int64_t i) { return read_as<Whole>(heap + i); };
    const auto precedes = [&, keys = x.moved(row, 0).at](Whole a, Whole b) -> bool {
      const Whole left = entry(step, keys, x.depth, a), right = entry(step, keys, x.depth, b);
      return (left < right) | ((left == right) & (a < b));
    };
    const auto sink = [&](Whole position, int64_t hole, int64_t size) {
      for (int64_t child; (child = 2 * hole + 1) < size; hole = child) {
        if (child + 1 < size) child += precedes(at(child), at(child + 1));
        if (!precedes(position, at(child))) break;
        set(heap + hole, at(child));
      }
      set(heap + hole, position);
    };
    for (int64_t i = count - 1; i >= 0; --i) sink(i, i, count);
    for (int64_t i = count; i < length; ++i) {
      if (precedes(i, at(0))) sink(i, 0, count);
    }
    for (int64_t size = count - 1; size > 0; --size) {
      const Whole last = at(size);
      set(heap + size, at(0));
      sink(last, 0, size);
    }
  }
}

// The entries of x at the positions in the third operand.
inline void pick(const Step& step, Word** bases) {
  const Cursor out(step.operands[0], bases), x(step.operands[1], bases), positions(step.operands[2], bases);
  for (int64_t row = 0; row < step.sizes[kRows]; ++row) {
    for (int64_t i = 0; i < step.sizes[kColumns]; ++i) {
      const Whole position = read_as<Whole>(positions.moved(row, i).at);
      set(out.moved(row, i).at, entry(step, x.moved(row, 0).at, x.depth, position));
    }
  }
}

}  // namespace jaxrt::machine
