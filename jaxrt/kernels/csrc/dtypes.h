// The 16-bit floats, as storage only: simd.h widens them.
#pragma once

#include <cstdint>

namespace jaxrt {

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

}  // namespace jaxrt
