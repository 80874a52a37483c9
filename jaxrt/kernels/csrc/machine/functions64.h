// The elementary functions in float64, each within a few units in the last place.
#pragma once

#include <cmath>

#include "machine/words.h"

namespace jaxrt::machine::floats {

// The logarithm of 2, in two parts. The first has so few bits that its product with an exponent is exact.
inline constexpr double kLog2High = 0x1.62e42feep-1, kLog2Low = 0x1.a39ef35793c76p-33;

// exp(x) = 2^n * (1 + rest), for an x that is clamped to about the range of exp.
struct Exponential {
  Ints n;
  Vec rest;

  JAXRT_INLINE explicit Exponential(Vec x) {
    constexpr double kRounder = 0x1.8p52;  // Adding it leaves the nearest integer in the low bits.
    const Vec shifted = x * M_LOG2E + kRounder, whole = shifted - kRounder;
    const Vec r = x - whole * kLog2High - whole * kLog2Low;
    // Taylor's series, whose next term is below the last bit.
    Vec series{};
    double factorial = 6227020800;
    JAXRT_UNROLL for (int k = 13; k > 1; factorial /= k--) series = series * r + 1 / factorial;
    n = Ints(Bits(shifted) - Bits(splat(kRounder)));
    rest = series * r * r + r;
  }

  // x * 2^n, in two halves, since 2^n alone may be out of range.
  JAXRT_INLINE Vec scaled(Vec x) const {
    const Bits half = Bits(n >> 1);
    return x * Vec((half + 1023) << 52) * Vec((Bits(n) - half + 1023) << 52);
  }
};

inline Vec exp(Vec x) {
  const Exponential e(clamp(x, -750, 710));
  return e.scaled(e.rest + 1);
}

inline Vec expm1(Vec x) {
  const Exponential e(clamp(x, -40, 710));
  const Vec power = e.scaled(splat(1));
  return x > 40 ? e.scaled(e.rest + 1) : power * e.rest + (power - 1);
}

inline Vec tanh(Vec x) {
  const Vec grown = expm1(2 * clamp(absolute(x), 0, 20));
  return with_sign(absolute(grown / (grown + 2)), x);
}

inline Vec logistic(Vec x) { return 1 / (1 + exp(-x)); }

// x = 2^n * m with m near 1, and log(m) = 2 atanh(s) for s = (m - 1) / (m + 1).
inline Vec log(Vec x) {
  constexpr uint64_t kRootHalf = 0x3fe6a09e667f3bcd;
  const Ints n = Ints(Bits(x) - kRootHalf) >> 52;
  const Vec m = Vec(Bits(x) - (Bits(n) << 52)), s = (m - 1) / (m + 1), u = s * s, whole = to_floats(n);
  Vec series{};
  JAXRT_UNROLL for (int k = 21; k > 1; k -= 2) series = series * u + 2.0 / k;
  const Vec finite = whole * kLog2High + (2 * s + (series * u * s + whole * kLog2Low));
  return x == 0 ? splat(-INFINITY) : x < 0 ? splat(NAN) : x < INFINITY ? finite : x;
}

inline Vec sqrt(Vec x) { return by_element([](double x) { return std::sqrt(x); }, x); }
inline Vec erf(Vec x) { return by_element([](double x) { return std::erf(x); }, x); }
inline Vec erfc(Vec x) { return by_element([](double x) { return std::erfc(x); }, x); }

}  // namespace jaxrt::machine::floats
