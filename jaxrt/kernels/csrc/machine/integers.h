// The operations on integers, each as XLA defines it. They serve booleans too, which are 0 or 1.
#pragma once

#include "machine/words.h"

namespace jaxrt::machine::integers {

inline Vec copy(Vec x) { return x; }
inline Vec select(Vec which, Vec zero, Vec other) { return Ints(which) == 0 ? zero : other; }
inline Vec to_float(Vec x) { return to_floats(Ints(x)); }

// The low 32 bits, with their sign: what is left of a result in int32.
inline Vec wrap(Vec x) { return Vec(Ints(Bits(x) << (kBits - 32)) >> (kBits - 32)); }

// Unsigned arithmetic wraps round, as XLA's does.
inline Vec add(Vec a, Vec b) { return Vec(Bits(a) + Bits(b)); }
inline Vec sub(Vec a, Vec b) { return Vec(Bits(a) - Bits(b)); }
inline Vec mul(Vec a, Vec b) { return Vec(Bits(a) * Bits(b)); }
inline Vec neg(Vec x) { return Vec(-Bits(x)); }
inline Vec abs(Vec x) { return Ints(x) < 0 ? neg(x) : x; }
inline Vec sign(Vec x) { return Vec((Ints(x) < 0) - (Ints(x) > 0)); }
inline Vec max(Vec a, Vec b) { return Ints(a) > Ints(b) ? a : b; }
inline Vec min(Vec a, Vec b) { return Ints(a) < Ints(b) ? a : b; }

// Never traps: x / 0 is -1, and the lowest integer divided by -1 is itself.
inline Vec div(Vec a, Vec b) {
  const Ints zero = Ints(b) == 0, minus_one = Ints(b) == -1;
  const Ints quotient = Ints(a) / ((zero | minus_one) ? Ints{} + 1 : Ints(b));
  return Vec((minus_one ? Ints(neg(a)) : quotient) | zero);
}

inline Vec rem(Vec a, Vec b) { return sub(a, mul(div(a, b), b)); }

inline Vec both(Vec a, Vec b) { return Vec(Bits(a) & Bits(b)); }
inline Vec either(Vec a, Vec b) { return Vec(Bits(a) | Bits(b)); }
inline Vec differ(Vec a, Vec b) { return Vec(Bits(a) ^ Bits(b)); }

// A shift by a word's width or more, or by a negative amount, leaves none of the bits.
inline Vec shift_left(Vec x, Vec places) {
  return Bits(places) < kBits ? Vec(Bits(x) << (Bits(places) & (kBits - 1))) : Vec{};
}
inline Vec shift_right(Vec x, Vec places) {
  return Vec(Ints(x) >> (Bits(places) < kBits ? Ints(places) : Ints{} + (kBits - 1)));
}

inline Vec eq(Vec a, Vec b) { return Vec((Ints(a) == Ints(b)) & 1); }
inline Vec ne(Vec a, Vec b) { return Vec((Ints(a) != Ints(b)) & 1); }
inline Vec lt(Vec a, Vec b) { return Vec((Ints(a) < Ints(b)) & 1); }
inline Vec le(Vec a, Vec b) { return Vec((Ints(a) <= Ints(b)) & 1); }

}  // namespace jaxrt::machine::integers
