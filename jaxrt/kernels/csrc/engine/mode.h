// The floating-point mode in which kernels are rehearsed and run, whatever the caller's is.
#pragma once

#include <cfenv>
#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jaxrt {

// While it lasts, floats round to nearest and trap on nothing. On x86-64 and ARM64 they also flush
// subnormals to zero, as they do in XLA.
class FloatMode {
 public:
  FloatMode(const FloatMode&) = delete;

#if defined(__x86_64__)
  FloatMode() : callers_(_mm_getcsr()) { _mm_setcsr(0x9fc0); }
  ~FloatMode() { _mm_setcsr(callers_); }

 private:
  const unsigned callers_;
#elif defined(__aarch64__)
  FloatMode() {
    asm volatile("mrs %0, fpcr" : "=r"(callers_));
    set(1 << 24);
  }
  ~FloatMode() { set(callers_); }

 private:
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }

  uint64_t callers_;
#else
  FloatMode() { std::fegetenv(&callers_), std::fesetenv(FE_DFL_ENV); }
  ~FloatMode() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_;
#endif
};

}  // namespace jaxrt
