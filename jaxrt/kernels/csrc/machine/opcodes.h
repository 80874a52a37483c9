// The instructions by name, and what each assumes about its operands.
#pragma once

#include <string_view>

#include "machine/control.h"
#include "machine/elementwise.h"
#include "machine/floats.h"
#include "machine/integers.h"
#include "machine/narrow.h"
#include "machine/naturals.h"
#include "machine/product.h"
#include "machine/reduce.h"
#include "machine/sorting.h"

namespace jaxrt::machine {

struct Opcode {
  std::string_view name;
  Kernel kernel;
  // The column stride of each operand: '0', '1', 'b' for either of those, or '*' for any.
  std::string_view columns;
};

#define JAXRT_UNARY(type, f) {#type "." #f, map<type::f>, "1b"}
#define JAXRT_BINARY(type, f) {#type "." #f, map<type::f>, "1bb"}
#define JAXRT_REDUCING(type, f)                                             \
  JAXRT_BINARY(type, f), {#type "." #f ".down", reduce_down<type::f>, "1b1"}, \
      {#type "." #f ".across", reduce_across<type::f>, "0010"}
#define JAXRT_NARROW(type) \
  {"encode." #type, map<type::encode>, "1b"}, {"decode." #type, map<type::decode>, "1b"}

inline constexpr Opcode kOpcodes[] = {
    {"repeat", repeat, "0"},
    {"while", as_long_as, "0"},
    {"when", when, "00"},
    {"seek", seek, "110"},
    {"copy", map<integers::copy>, "1b"},
    {"shuffle", shuffle, "**"},
    {"order", order, "10"},
    {"pick", pick, "10*"},
    {"select", map<integers::select>, "1bbb"},
    {"product.matrix", product<kMatrix>, "1b01"},
    {"product.batched", product<kBatched>, "1b01"},
    {"product.depthwise", product<kDepthwise>, "1b11"},
    {"product.across", product_across, "0011"},

    JAXRT_REDUCING(floats, add), JAXRT_REDUCING(floats, mul), JAXRT_REDUCING(floats, max),
    JAXRT_REDUCING(floats, min),
    JAXRT_BINARY(floats, sub), JAXRT_BINARY(floats, div), JAXRT_BINARY(floats, pow),
    JAXRT_BINARY(floats, atan2), JAXRT_BINARY(floats, eq), JAXRT_BINARY(floats, ne),
    JAXRT_BINARY(floats, lt), JAXRT_BINARY(floats, le),
    JAXRT_UNARY(floats, neg), JAXRT_UNARY(floats, abs), JAXRT_UNARY(floats, sign),
    JAXRT_UNARY(floats, is_finite), JAXRT_UNARY(floats, round_even), JAXRT_UNARY(floats, round_away),
    JAXRT_UNARY(floats, floor), JAXRT_UNARY(floats, ceil), JAXRT_UNARY(floats, to_int),
    JAXRT_UNARY(floats, sqrt), JAXRT_UNARY(floats, rsqrt), JAXRT_UNARY(floats, exp),
    JAXRT_UNARY(floats, expm1), JAXRT_UNARY(floats, log), JAXRT_UNARY(floats, log1p),
    JAXRT_UNARY(floats, tanh), JAXRT_UNARY(floats, logistic), JAXRT_UNARY(floats, erf),
    JAXRT_UNARY(floats, erfc), JAXRT_UNARY(floats, sin), JAXRT_UNARY(floats, cos),
    JAXRT_UNARY(floats, tan), JAXRT_UNARY(floats, asin), JAXRT_UNARY(floats, acos),
    JAXRT_UNARY(floats, atan), JAXRT_UNARY(floats, sinh), JAXRT_UNARY(floats, cosh),
    JAXRT_UNARY(floats, asinh), JAXRT_UNARY(floats, acosh), JAXRT_UNARY(floats, atanh),
    JAXRT_UNARY(floats, cbrt), JAXRT_UNARY(floats, exp2), JAXRT_UNARY(floats, log2),
    JAXRT_BINARY(floats, rem), JAXRT_UNARY(floats, to_natural),

    JAXRT_REDUCING(integers, add), JAXRT_REDUCING(integers, mul), JAXRT_REDUCING(integers, max),
    JAXRT_REDUCING(integers, min),
    JAXRT_BINARY(integers, sub), JAXRT_BINARY(integers, div), JAXRT_BINARY(integers, rem),
    JAXRT_REDUCING(integers, both), JAXRT_REDUCING(integers, either), JAXRT_REDUCING(integers, differ),
    JAXRT_BINARY(integers, eq), JAXRT_BINARY(integers, ne), JAXRT_BINARY(integers, lt),
    JAXRT_BINARY(integers, le), JAXRT_BINARY(integers, shift_left), JAXRT_BINARY(integers, shift_right),
    JAXRT_UNARY(integers, neg), JAXRT_UNARY(integers, abs), JAXRT_UNARY(integers, sign),
    JAXRT_UNARY(integers, to_float), JAXRT_UNARY(integers, wrap),

    JAXRT_REDUCING(naturals, max), JAXRT_REDUCING(naturals, min), JAXRT_BINARY(naturals, div),
    JAXRT_BINARY(naturals, rem), JAXRT_BINARY(naturals, lt), JAXRT_BINARY(naturals, le),
    JAXRT_BINARY(naturals, shift_right), JAXRT_UNARY(naturals, sign), JAXRT_UNARY(naturals, to_float),
    JAXRT_UNARY(naturals, population_count), JAXRT_UNARY(naturals, clz),

    JAXRT_NARROW(bfloat16), JAXRT_NARROW(float16),
#if defined(JAXRT_MACHINE64)
    JAXRT_NARROW(float32),
#endif
};

#undef JAXRT_UNARY
#undef JAXRT_BINARY
#undef JAXRT_REDUCING
#undef JAXRT_NARROW

}  // namespace jaxrt::machine
