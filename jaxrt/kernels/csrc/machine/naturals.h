// The operations in which unsigned integers differ from signed ones, each as XLA defines it.
#pragma once

#include "machine/integers.h"

namespace jaxrt::machine::naturals {

inline Vec to_float(Vec x) { return __builtin_convertvector(Bits(x), Vec); }

inline Vec sign(Vec x) { return Vec((Bits(x) != 0) & 1); }
inline Vec max(Vec a, Vec b) { return Bits(a) > Bits(b) ? a : b; }
inline Vec min(Vec a, Vec b) { return Bits(a) < Bits(b) ? a : b; }
inline Vec lt(Vec a, Vec b) { return Vec((Bits(a) < Bits(b)) & 1); }
inline Vec le(Vec a, Vec b) { return Vec((Bits(a) <= Bits(b)) & 1); }

// Never traps: x / 0 has all of its bits set.
inline Vec div(Vec a, Vec b) {
  const Bits zero = Bits(Bits(b) == 0);
  return Vec((Bits(a) / (Bits(b) | zero)) | zero);
}

inline Vec rem(Vec a, Vec b) { return integers::sub(a, integers::mul(div(a, b), b)); }

inline Vec shift_right(Vec x, Vec places) {
  return Bits(places) < kBits ? Vec(Bits(x) >> (Bits(places) & (kBits - 1))) : Vec{};
}

inline Vec population_count(Vec x) {
  Bits counts = Bits(x);
  for (int i = 0; i < kFloats; ++i) counts[i] = __builtin_popcountll(counts[i]);
  return Vec(counts);
}

inline Vec clz(Vec x) {
  Bits counts = Bits(x);
  for (int i = 0; i < kFloats; ++i) counts[i] = counts[i] ? __builtin_clzll(counts[i]) - (64 - kBits) : kBits;
  return Vec(counts);
}

}  // namespace jaxrt::machine::naturals
