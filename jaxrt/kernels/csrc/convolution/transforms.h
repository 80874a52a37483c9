// Winograd's F(n, 3): n outputs of a three-tap filter from n + 2 products.
//
// The divisions of the interpolation are all in `restore`, which runs least often.
#pragma once

#include <array>

#include "simd.h"

namespace jaxrt::windows::winograd {

template <int kCount> using Line = std::array<Vec, kCount>;

// For floats. The polynomials are evaluated at 0, ±√½, ±√2 and infinity, which loses fewer bits than the usual
// 0, ±1, ±2 do.
struct Fours {
  using Element = float;
  static constexpr int kTile = 4;
  static constexpr double kNear = 0.70710678118654752, kFar = 2 * kNear;

  JAXRT_INLINE static Line<6> from_taps(Vec g0, Vec g1, Vec g2) {
    constexpr float a = kNear, b = kFar;
    const Vec near = g0 + 0.5f * g2, far = g0 + 2.0f * g2;
    return {g0, near + a * g1, near - a * g1, far + b * g1, far - b * g1, g2};
  }

  JAXRT_INLINE static Line<6> from_inputs(const Line<6>& d) {
    constexpr float a = kNear, b = kFar;
    const Vec near_even = d[4] - 2.0f * d[2], near_odd = d[3] - 2.0f * d[1];
    const Vec far_even = d[4] - 0.5f * d[2], far_odd = d[3] - 0.5f * d[1];
    return {(d[0] + d[4]) - 2.5f * d[2], near_even + a * near_odd, near_even - a * near_odd,
            far_even + b * far_odd,      far_even - b * far_odd,   (d[1] + d[5]) - 2.5f * d[3]};
  }

  JAXRT_INLINE static Line<4> restore(const Line<6>& m) {
    constexpr double near = -2.0 / 3, far = 1.0 / 6;
    const Vec near_even = m[1] + m[2], near_odd = m[1] - m[2], far_even = m[3] + m[4], far_odd = m[3] - m[4];
    return {m[0] + float(near) * near_even + float(far) * far_even,
            float(near * kNear) * near_odd + float(far * kFar) * far_odd,
            float(near / 2) * near_even + float(far * 2) * far_even,
            m[5] + float(near * kNear / 2) * near_odd + float(far * kFar * 2) * far_odd};
  }
};

// For small images, and for bfloat16, which has too few bits for larger tiles. The points are 0, ±1 and infinity,
// so each output is made of its own window's inputs alone.
template <class T> struct Twos {
  using Element = T;
  static constexpr int kTile = 2;

  JAXRT_INLINE static Line<4> from_taps(Vec g0, Vec g1, Vec g2) { return {g0, (g0 + g2) + g1, (g0 + g2) - g1, g2}; }

  JAXRT_INLINE static Line<4> from_inputs(const Line<4>& d) {
    return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]};
  }

  JAXRT_INLINE static Line<2> restore(const Line<4>& m) {
    return {m[0] + 0.5f * (m[1] + m[2]), m[3] + 0.5f * (m[1] - m[2])};
  }
};

// The element `i` of each line.
template <size_t kLines, size_t kCount>
JAXRT_INLINE Line<kLines> column(const std::array<Vec, kCount> (&lines)[kLines], int i) {
  Line<kLines> taken;
  JAXRT_UNROLL for (size_t line = 0; line < kLines; ++line) taken[line] = lines[line][i];
  return taken;
}

}  // namespace jaxrt::windows::winograd
