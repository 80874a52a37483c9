// The machine's word, and vectors of it. With 64 bits, the names here stand in for those of simd.h.
#pragma once

#include "simd.h"

namespace jaxrt::machine {

#if !defined(JAXRT_MACHINE64)

using Word = float;
using Whole = int32_t;

#else

using Word = double;
using Whole = int64_t;

inline constexpr int kFloats = jaxrt::kFloats / 2;

using Vec = double __attribute__((vector_size(8 * kFloats)));
using Ints = int64_t __attribute__((vector_size(8 * kFloats)));
using Bits = uint64_t __attribute__((vector_size(8 * kFloats)));

JAXRT_INLINE Vec splat(double x) { return x - Vec{}; }
JAXRT_INLINE Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }

JAXRT_INLINE Ints element_numbers() {
  static constexpr int64_t numbers[8] = {0, 1, 2, 3, 4, 5, 6, 7};
  return read_as<Ints>(numbers);
}

// A double moves as the two floats that fill its place.
JAXRT_INLINE Vec load(const double* from, int64_t count = kFloats) {
  return Vec(jaxrt::load(reinterpret_cast<const float*>(from), 2 * count));
}
JAXRT_INLINE void store(double* to, Vec x, int64_t count = kFloats) {
  jaxrt::store(reinterpret_cast<float*>(to), jaxrt::Vec(x), 2 * count);
}

inline constexpr uint64_t kSign = uint64_t{1} << 63;

JAXRT_INLINE Vec maximum(Vec a, Vec b) { return a != a ? a : a > b ? a : b; }
JAXRT_INLINE Vec minimum(Vec a, Vec b) { return a != a ? a : a < b ? a : b; }
JAXRT_INLINE Vec absolute(Vec x) { return Vec(Bits(x) & ~kSign); }
JAXRT_INLINE Vec with_sign(Vec magnitude, Vec of) { return Vec(Bits(magnitude) | (Bits(of) & kSign)); }
JAXRT_INLINE Vec clamp(Vec x, double low, double high) {
  return x < low ? splat(low) : x > high ? splat(high) : x;
}

template <int kBit = kFloats / 2, class Combine> JAXRT_INLINE double reduce(Vec x, Combine combine) {
  if constexpr (kBit == 0) return x[0];
  else return reduce<kBit / 2>(combine(x, Vec(swap_elements<2 * kBit>(jaxrt::Vec(x)))), combine);
}

JAXRT_INLINE double reduce_sum(Vec x) {
  return reduce(x, [](Vec a, Vec b) { return a + b; });
}

#endif

inline constexpr int kBits = 8 * sizeof(Word);

template <class F, class... Vecs> JAXRT_INLINE Vec by_element(F f, Vecs... x) {
  Vec result{};
  for (int i = 0; i < kFloats; ++i) result[i] = f(x[i]...);
  return result;
}

}  // namespace jaxrt::machine
