// Rounding to bfloat16, and the processor's own product of pairs of them.
#pragma once

#include "simd.h"

namespace jaxrt {

// The nearest bfloat16, as the processor's own conversion gives it: ties go to even, and subnormals to zero.
JAXRT_INLINE Vec round_to_bfloat16(Vec x) {
  const Bits bits = Bits(x), nearest = bits + 0x7fff + (bits >> 16 & 1);
  const Bits normal = (bits & 0x7f800000) == 0 ? bits & 0x80000000u : nearest;
  return Vec((x != x ? bits | 0x00400000 : normal) & 0xffff0000u);
}

#if defined(__AVX512F__)
// These need "avx512bf16". As assembly, they spare the kernels a fourth build.
JAXRT_INLINE Vec add_pair_products(Vec sum, Bits a, Bits b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

JAXRT_INLINE void store(BFloat16* to, Vec x) {
  __m256i rounded;
  asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(x));
  std::memcpy(to, &rounded, sizeof rounded);
}

JAXRT_INLINE void store(BFloat16* to, Vec first, Vec second) {
  Vec rounded;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(rounded) : "v"(first), "v"(second));
  store(reinterpret_cast<float*>(to), rounded);
}
#else
void store(BFloat16* to, Vec x);
void store(BFloat16* to, Vec first, Vec second);
Vec add_pair_products(Vec sum, Bits a, Bits b);
#endif

}  // namespace jaxrt
