// The elementary functions in float32, each within a few units in the last place.
#pragma once

#include <cmath>

#include "functions.h"
#include "machine/words.h"

namespace jaxrt::machine::floats {

inline Vec sqrt(Vec x) { return jaxrt::sqrt(x); }
inline Vec exp(Vec x) { return jaxrt::exp(x); }
inline Vec tanh(Vec x) { return jaxrt::tanh(x); }
inline Vec logistic(Vec x) { return jaxrt::logistic(x); }
inline Vec erf(Vec x) { return jaxrt::erf(x); }

inline Vec expm1(Vec x) {
  const Exponential e(clamp(x, -20.0f, 89.0f));
  const Vec power = e.scaled(splat(1.0f));
  return x > 20.0f ? e.scaled(e.rest + 1.0f) : power * e.rest + (power - 1.0f);
}

// erfc(x) = exp(-x^2) * t * p(t) for t = 1 / (1 + x / 2), where p is a least-squares fit.
inline Vec erfc(Vec x) {
  const Vec size = clamp(absolute(x), 0.0f, 11.0f), t = 1.0f / (1.0f + 0.5f * size), u = t - 0.5f;
  Vec p = splat(6.474618495e-3f);
  for (float c : {-6.533498036e-2f, 4.810275293e-2f, 9.677291654e-2f, -1.031382107e-1f, -1.719766478e-1f,
                  1.457514114e-1f, 5.589419885e-1f, 6.871608236e-1f, 5.107913602e-1f}) {
    p = p * u + c;
  }
  // The exponential would magnify the rounding of x^2, so an exact part of it is taken alone.
  const Vec head = Vec(Bits(size) & 0xfffff000u);
  const Vec tail = jaxrt::exp(-head * head) * jaxrt::exp((head - size) * (head + size)) * t * p;
  return x < 0.0f ? 2.0f - tail : tail;
}

// x = 2^n * m with m near 1, and log(m) = 2 atanh(s) for s = (m - 1) / (m + 1).
inline Vec log(Vec x) {
  constexpr uint32_t kRootHalf = 0x3f3504f3;
  const Ints n = Ints(Bits(x) - kRootHalf) >> 23;
  const Vec m = Vec(Bits(x) - (Bits(n) << 23)), s = (m - 1.0f) / (m + 1.0f), u = s * s;
  const Vec series = (((2.0f / 9 * u + 2.0f / 7) * u + 2.0f / 5) * u + 2.0f / 3) * u * s + 2.0f * s;
  const Vec finite = to_floats(n) * 0.69314718056f + series;
  return x == 0.0f ? splat(-INFINITY) : x < 0.0f ? splat(NAN) : x < INFINITY ? finite : x;
}

}  // namespace jaxrt::machine::floats
