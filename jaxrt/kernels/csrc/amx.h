// Products of bfloat16 on Intel's matrix unit. As assembly, they spare the kernels another build.
#pragma once

#include "call.h"
#include "simd.h"

namespace jaxrt::amx {

// A block of sums is kBlock by kBlock, in four registers of kHalf by kHalf. One step takes kHalf pairs of depth.
inline constexpr int kHalf = 16, kBlock = 2 * kHalf;

inline bool usable() { return kFloats == 16 && jaxrt_supports("amx"); }

// Rows of pairs, `stride` bytes apart. Those of the next step start `step` bytes on. There must be room for
// whole halves of a block, and zeros up to a whole step.
struct Rows {
  const char* data;
  int64_t count, stride, step;
};

// Two halves of kHalf columns, whose rows of pairs are `stride` bytes apart.
struct Columns {
  const char *left, *right;
  int64_t pairs, stride;
};

#if defined(__AVX512F__)
// Holds this thread's matrix registers. While it does, a switch of threads has 8 KB more to save.
class Unit {
 public:
  explicit Unit(bool wanted) : held_(wanted) {
    struct alignas(64) Shapes {
      uint8_t palette[16];
      uint16_t bytes[16];
      uint8_t rows[16];
    };
    static constexpr Shapes kShapes{{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    if (held_) asm volatile("ldtilecfg %0" ::"m"(kShapes));
  }
  Unit(const Unit&) = delete;
  ~Unit() {
    if (held_) asm volatile("tilerelease");
  }

 private:
  bool held_;
};

template <int kTo> JAXRT_INLINE void fill(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "n"(kTo) : "memory");
}

// The same for data that should not push the weights out of the first cache.
template <int kTo> JAXRT_INLINE void fill_once(const void* from, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "n"(kTo) : "memory");
}

template <int kSum> JAXRT_INLINE void start(const float* from, bool add) {
  if (add) return fill<kSum>(from, 4 * kBlock);
  asm volatile("tilezero %%tmm%c0" ::"n"(kSum));
}

template <int kSum, int kLeft, int kRight> JAXRT_INLINE void add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(kSum), "n"(kLeft), "n"(kRight));
}

template <int kSum> JAXRT_INLINE void finish(float* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(int64_t{4 * kBlock}), "n"(kSum) : "memory");
}

// Sets sums[kBlock, kBlock] to x @ w, or adds that, and calls `meanwhile` at each step. A Unit must be held.
template <class Meanwhile> JAXRT_INLINE void multiply(Rows x, Columns w, float* sums, bool add, Meanwhile meanwhile) {
  const bool is_tall = x.count > kHalf;
  float* const lower = sums + kHalf * kBlock;
  start<0>(sums, add), start<1>(sums + kHalf, add);
  if (is_tall) start<2>(lower, add), start<3>(lower + kHalf, add);
  Bits last[2][kHalf];
  for (; w.pairs > 0; w.pairs -= kHalf, x.data += x.step, w.left += kHalf * w.stride, w.right += kHalf * w.stride) {
    if (w.pairs < kHalf) {
      for (int row = 0; row < kHalf; ++row) {
        last[0][row] = row < w.pairs ? read_as<Bits>(w.left + row * w.stride) : Bits{};
        last[1][row] = row < w.pairs ? read_as<Bits>(w.right + row * w.stride) : Bits{};
      }
      w = {reinterpret_cast<const char*>(last[0]), reinterpret_cast<const char*>(last[1]), w.pairs, sizeof(Bits)};
    }
    fill_once<4>(x.data, x.stride), fill<6>(w.left, w.stride), add_product<0, 4, 6>();
    fill<7>(w.right, w.stride), add_product<1, 4, 7>();
    if (is_tall) fill_once<5>(x.data + kHalf * x.stride, x.stride), add_product<2, 5, 6>(), add_product<3, 5, 7>();
    meanwhile();
  }
  finish<0>(sums), finish<1>(sums + kHalf);
  if (is_tall) finish<2>(lower), finish<3>(lower + kHalf);
}
#else
struct Unit {
  explicit Unit(bool) {}
};

template <class Meanwhile> void multiply(Rows, Columns, float*, bool, Meanwhile) { __builtin_unreachable(); }
#endif

}  // namespace jaxrt::amx
