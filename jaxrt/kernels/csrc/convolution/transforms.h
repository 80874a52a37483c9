// Winograd's F(4, 3): four outputs of a three-tap filter from six products.
//
// The polynomials are evaluated at 0, ±√½, ±√2 and infinity, which loses fewer bits than the usual
// 0, ±1, ±2 do. The divisions of the interpolation are all in `restore`, which runs least often.
#pragma once

#include <array>

#include "simd.h"

namespace jaxrt::windows::winograd {

inline constexpr int kTile = 4, kSpan = 6, kPoints = kSpan * kSpan;
inline constexpr double kNear = 0.70710678118654752, kFar = 2 * kNear;

using Six = std::array<Vec, kSpan>;

JAXRT_INLINE Six from_taps(Vec g0, Vec g1, Vec g2) {
  constexpr float a = kNear, b = kFar;
  const Vec near = g0 + 0.5f * g2, far = g0 + 2.0f * g2;
  return {g0, near + a * g1, near - a * g1, far + b * g1, far - b * g1, g2};
}

JAXRT_INLINE Six from_inputs(const Six& d) {
  constexpr float a = kNear, b = kFar;
  const Vec near_even = d[4] - 2.0f * d[2], near_odd = d[3] - 2.0f * d[1];
  const Vec far_even = d[4] - 0.5f * d[2], far_odd = d[3] - 0.5f * d[1];
  return {(d[0] + d[4]) - 2.5f * d[2], near_even + a * near_odd, near_even - a * near_odd,
          far_even + b * far_odd,      far_even - b * far_odd,   (d[1] + d[5]) - 2.5f * d[3]};
}

JAXRT_INLINE std::array<Vec, kTile> restore(const Six& m) {
  constexpr double near = -2.0 / 3, far = 1.0 / 6;
  const Vec near_even = m[1] + m[2], near_odd = m[1] - m[2], far_even = m[3] + m[4], far_odd = m[3] - m[4];
  return {m[0] + float(near) * near_even + float(far) * far_even,
          float(near * kNear) * near_odd + float(far * kFar) * far_odd,
          float(near / 2) * near_even + float(far * 2) * far_even,
          m[5] + float(near * kNear / 2) * near_odd + float(far * kFar * 2) * far_odd};
}

}  // namespace jaxrt::windows::winograd
