// Floats of fewer bits than a word: between their value, and their bits in the low end of a word.
#pragma once

#include <limits>
#include <type_traits>

#include "machine/words.h"

namespace jaxrt::machine {

template <int kExponent, int kMantissa> class Narrow {
  using Natural = std::make_unsigned_t<Whole>;

  static constexpr int kOwnMantissa = std::numeric_limits<Word>::digits - 1, kLost = kOwnMantissa - kMantissa;
  static constexpr Natural kOne = 1, kOwnBias = std::numeric_limits<Word>::max_exponent - 1;
  // How much larger a word's exponent is, for the same number.
  static constexpr Natural kGap = kOwnBias - ((kOne << (kExponent - 1)) - 1);
  static constexpr Natural kLeastNormal = kOne << kMantissa, kSignBit = kLeastNormal << kExponent;
  static constexpr Natural kInfinity = kSignBit - kLeastNormal;
  static constexpr Natural kOwnInfinity = (2 * kOwnBias + 1) << kOwnMantissa;
  static constexpr int kToSign = kBits - 1 - kExponent - kMantissa;

  // The word whose last place is worth the least subnormal. Adding it rounds to those.
  static Bits scale() { return Bits{} + ((kGap + 1 + kLost) << kOwnMantissa); }

 public:
  // Rounds to even. A NaN keeps what fits of its payload.
  static Vec encode(Vec x) {
    const Bits size = Bits(absolute(x)), payload = (size >> kLost) & (kLeastNormal - 1);
    Bits bits = ((size + ((kOne << (kLost - 1)) - 1) + ((size >> kLost) & 1)) >> kLost) - (kGap << kMantissa);
    if constexpr (kGap > 0) {
      bits = size < ((kGap + 1) << kOwnMantissa) ? Bits(Vec(size) + Vec(scale())) - scale() : bits;
    }
    bits = bits > kInfinity ? Bits{} + kInfinity : bits;
    bits = size > kOwnInfinity ? (payload == 0 ? Bits{} + kLeastNormal / 2 : payload) | kInfinity : bits;
    return Vec(bits | ((Bits(x) >> kToSign) & kSignBit));
  }

  static Vec decode(Vec x) {
    const Bits size = Bits(x) & (kSignBit - 1);
    Bits bits = (size + (kGap << kMantissa)) << kLost;
    if constexpr (kGap > 0) {
      bits = size < kLeastNormal ? Bits(Vec(scale() + size) - Vec(scale())) : bits;
      bits = size >= kInfinity ? bits | kOwnInfinity : bits;
    }
    return Vec(bits | ((Bits(x) & kSignBit) << kToSign));
  }
};

using bfloat16 = Narrow<8, 7>;
using float16 = Narrow<5, 10>;
using float32 = Narrow<8, 23>;

}  // namespace jaxrt::machine
