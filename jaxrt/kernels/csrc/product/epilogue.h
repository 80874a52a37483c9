// Elementwise work on a tile of a product while it is still in the cache: a bias, any activation, a
// gate, a residual. It is a short program, so that no way of writing these needs code of its own.
#pragma once

#include "functions.h"
#include "product/tile.h"

namespace jaxrt::products {

// In the order of `OPERATIONS` in product.py.
enum class Op {
  kCopy,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMax,
  kMin,
  kNeg,
  kAbs,
  kExp,
  kTanh,
  kLogistic,
  kErf,
  kErfc,
  kCount
};

// The part of some value that lines up with a tile. A stride of 0 repeats one row.
struct Patch {
  float* data;
  int64_t stride;
};

// Fetches a patch while its tile is still being multiplied.
JAXRT_INLINE void prefetch(Patch patch, int64_t rows) {
  for (int64_t r = 0; r < rows; ++r) {
    for (int c = 0; c < kPanel; c += 16) __builtin_prefetch(patch.data + r * patch.stride + c, 0, 2);
  }
}

template <class F>
JAXRT_INLINE void map_patch(Patch to, Patch a, Patch b, int64_t rows, int64_t columns, F f) {
  if (columns == kPanel) {
    for (int64_t r = 0; r < rows; ++r, to.data += to.stride, a.data += a.stride, b.data += b.stride) {
      _Pragma("GCC unroll 1") for (int c = 0; c < kPanel; c += 2 * kFloats) {
        const Vec left = f(load(a.data + c), load(b.data + c));
        const Vec right = f(load(a.data + c + kFloats), load(b.data + c + kFloats));
        store(to.data + c, left);
        store(to.data + c + kFloats, right);
      }
    }
    return;
  }
  for (int64_t r = 0; r < rows; ++r, to.data += to.stride, a.data += a.stride, b.data += b.stride) {
    for (int64_t c = 0; c < columns; c += kFloats) {
      store(to.data + c, f(load(a.data + c, columns - c), load(b.data + c, columns - c)), columns - c);
    }
  }
}

inline void apply(Op op, Patch to, Patch left, Patch right, int64_t rows, int64_t columns) {
#define JAXRT_CASE(name, result) \
  case Op::name:                 \
    return map_patch(to, left, right, rows, columns, [](Vec a, Vec b) JAXRT_INLINED { return result; })
  switch (op) {
    JAXRT_CASE(kCopy, a);
    JAXRT_CASE(kAdd, a + b);
    JAXRT_CASE(kSub, a - b);
    JAXRT_CASE(kMul, a * b);
    JAXRT_CASE(kDiv, a / b);
    JAXRT_CASE(kMax, maximum(a, b));
    JAXRT_CASE(kMin, minimum(a, b));
    JAXRT_CASE(kNeg, -a);
    JAXRT_CASE(kAbs, absolute(a));
    JAXRT_CASE(kExp, exp(a));
    JAXRT_CASE(kTanh, tanh(a));
    JAXRT_CASE(kLogistic, logistic(a));
    JAXRT_CASE(kErf, erf(a));
    JAXRT_CASE(kErfc, erfc(a));
    case Op::kCount:
      return;
  }
#undef JAXRT_CASE
}

}  // namespace jaxrt::products
