// The operations on floats, each as XLA defines it. Comparisons give 0 or 1.
#pragma once

#include <cmath>
#include <limits>

#if defined(JAXRT_MACHINE64)
#include "machine/functions64.h"
#else
#include "machine/functions32.h"
#endif

namespace jaxrt::machine::floats {

// From here on, floats have no fraction.
inline constexpr Word kWhole = 1 / std::numeric_limits<Word>::epsilon();

inline Vec truth(Ints mask) { return Vec(mask & 1); }

inline Vec add(Vec a, Vec b) { return a + b; }
inline Vec sub(Vec a, Vec b) { return a - b; }
inline Vec mul(Vec a, Vec b) { return a * b; }
inline Vec div(Vec a, Vec b) { return a / b; }
inline Vec max(Vec a, Vec b) { return maximum(a, b); }
inline Vec min(Vec a, Vec b) { return minimum(a, b); }
inline Vec neg(Vec x) { return -x; }
inline Vec abs(Vec x) { return absolute(x); }
inline Vec sign(Vec x) { return absolute(x) > 0.0f ? with_sign(splat(1.0f), x) : x; }

inline Vec eq(Vec a, Vec b) { return truth(a == b); }
inline Vec ne(Vec a, Vec b) { return truth(a != b); }
inline Vec lt(Vec a, Vec b) { return truth(a < b); }
inline Vec le(Vec a, Vec b) { return truth(a <= b); }
inline Vec is_finite(Vec x) { return truth(absolute(x) < INFINITY); }

inline Vec round_even(Vec x) {
  const Vec size = absolute(x);
  return size < kWhole ? with_sign((size + kWhole) - kWhole, x) : x;
}

inline Vec round_away(Vec x) {
  const Vec size = absolute(x), even = round_even(size);
  return with_sign(size - even == 0.5f ? even + 1.0f : even, x);
}

inline Vec floor(Vec x) {
  const Vec near = round_even(x);
  return near > x ? near - 1.0f : near;
}

inline Vec ceil(Vec x) { return -floor(-x); }

// Saturates, and takes NaN to 0.
inline Vec to_int(Vec x) {
  constexpr Whole kLeast = std::numeric_limits<Whole>::min(), kMost = std::numeric_limits<Whole>::max();
  constexpr Word kLimit = -Word(kLeast);
  const Vec safe = absolute(x) < kLimit ? x : Vec{};
  const Ints whole = __builtin_convertvector(safe, Ints);
  return Vec(x >= kLimit ? Ints{} + kMost : x <= -kLimit ? Ints{} + kLeast : whole);
}

inline Vec to_natural(Vec x) {
  constexpr Word kLimit = -2 * Word(std::numeric_limits<Whole>::min());
  const Bits natural = __builtin_convertvector(((x > 0.0f) & (x < kLimit)) ? x : Vec{}, Bits);
  return Vec(x >= kLimit ? ~Bits{} : natural);
}

inline Vec rsqrt(Vec x) { return 1.0f / sqrt(x); }

// The quotient makes up for what rounding 1 + x loses.
inline Vec log1p(Vec x) {
  const Vec sum = 1.0f + x;
  return sum == 1.0f ? x : x > 2 * kWhole ? log(x) : log(sum) * (x / (sum - 1.0f));
}

// The rare functions go through the C library.
inline Vec sin(Vec x) { return by_element([](Word x) { return std::sin(x); }, x); }
inline Vec cos(Vec x) { return by_element([](Word x) { return std::cos(x); }, x); }
inline Vec tan(Vec x) { return by_element([](Word x) { return std::tan(x); }, x); }
inline Vec asin(Vec x) { return by_element([](Word x) { return std::asin(x); }, x); }
inline Vec acos(Vec x) { return by_element([](Word x) { return std::acos(x); }, x); }
inline Vec atan(Vec x) { return by_element([](Word x) { return std::atan(x); }, x); }
inline Vec sinh(Vec x) { return by_element([](Word x) { return std::sinh(x); }, x); }
inline Vec cosh(Vec x) { return by_element([](Word x) { return std::cosh(x); }, x); }
inline Vec asinh(Vec x) { return by_element([](Word x) { return std::asinh(x); }, x); }
inline Vec acosh(Vec x) { return by_element([](Word x) { return std::acosh(x); }, x); }
inline Vec atanh(Vec x) { return by_element([](Word x) { return std::atanh(x); }, x); }
inline Vec cbrt(Vec x) { return by_element([](Word x) { return std::cbrt(x); }, x); }
inline Vec exp2(Vec x) { return by_element([](Word x) { return std::exp2(x); }, x); }
inline Vec log2(Vec x) { return by_element([](Word x) { return std::log2(x); }, x); }
inline Vec rem(Vec a, Vec b) { return by_element([](Word a, Word b) { return std::fmod(a, b); }, a, b); }
inline Vec pow(Vec a, Vec b) { return by_element([](Word a, Word b) { return std::pow(a, b); }, a, b); }
inline Vec atan2(Vec a, Vec b) { return by_element([](Word a, Word b) { return std::atan2(a, b); }, a, b); }

}  // namespace jaxrt::machine::floats
