// The machine again, with words of 64 bits: for programs in float64 and int64.
#define JAXRT_MACHINE64
#define machine machine64  // Both are linked into one library.
#include "machine.cc"
