// How a packed matrix is stored, and the readers that hand a panel of it out chunk by chunk.
//
// The layout is the same for every instruction set, so that one file of weights serves them all.
//
// A matrix is packed as panels of kPanel columns, each contiguous: [panels, depth, kPanel]. In bfloat16,
// neighbours in depth share a 32-bit word, [panels, depth / 2, kPanel, 2], which a shift or a mask
// widens and which the processor's own bfloat16 product takes as it is.
//
// A compact matrix holds bfloat16 values in 12 bits each, and loses nothing. Trained weights use few
// exponents, so each keeps its sign, its mantissa and 4 bits of exponent above its column's base. The
// rare one that is smaller than that is an exception, and is listed apart. In 32-bit words:
//
//   for each panel      kPanel bases, then three rows of kPanel words for every four in bfloat16
//   panels + 1 starts   where each panel's exceptions begin
//   exceptions          a place in the bfloat16 panel and the bits that belong there, in order of place
#pragma once

#include <algorithm>

#include "call.h"
#include "simd.h"

namespace jaxrt::products {

inline constexpr int kPanel = 32, kPanelVectors = kPanel / kFloats;
// Depth is padded to whole chunks.
inline constexpr int kChunk = 16;
inline constexpr int kChunkSize = kChunk * kPanel;

// A reader of bfloat16 calls use(row, vector, pairs) for each vector of its next chunk, in order of depth
// for each place across the panel.
class PairReader {
 public:
  explicit PairReader(const void* panel) : next_(static_cast<const BFloat16*>(panel)) {}

  template <class Use> JAXRT_INLINE void read(Use use) {
    JAXRT_UNROLL for (int row = 0; row < kChunk / 2; ++row) {
      JAXRT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        use(row, v, read_as<Bits>(next_ + 2 * (row * kPanel + v * kFloats)));
      }
    }
    next_ += kChunkSize;
  }

 private:
  const BFloat16* next_;
};

struct Exception {
  uint32_t place, bits;
};

// The sizes of the parts of a compact matrix, in words.
struct CompactLayout {
  int64_t panels, chunks;

  int64_t panel_words() const { return kPanel + chunks * kChunkSize * 3 / 8; }
  int64_t starts() const { return panels * panel_words(); }
  int64_t exceptions() const { return starts() + panels + 1; }
  // Until this holds, the sizes above may overflow.
  bool fits(int64_t words) const { return panels <= words / (panel_words() + 1) && exceptions() <= words; }
  // How many exceptions fit in a buffer of `words`.
  int64_t room(int64_t words) const { return (words - exceptions()) / 2; }
};

// In each half of a word, a code is the sign in bit 15 and the rest in bits 0 to 10. The bits between
// those, in three words, hold the codes of a fourth.
inline constexpr uint32_t kOwnBits = 0x87ff87ff;

template <class Words> JAXRT_INLINE Words fourth_code(Words a, Words b, Words c) {
  return (a >> 11 & 0x000f000f) | (b >> 7 & 0x00f000f0) | (c >> 3 & 0x07000700) | (c << 1 & 0x80008000);
}

JAXRT_INLINE void hide_fourth_code(Bits code, Bits& a, Bits& b, Bits& c) {
  a |= (code & 0x000f000f) << 11;
  b |= (code & 0x00f000f0) << 7;
  c |= (code & 0x07000700) << 3 | (code & 0x80008000) >> 1;
}

class CompactReader {
 public:
  // `room` must not be negative. Whatever the words hold, nothing outside them is read.
  CompactReader(const uint32_t* words, CompactLayout layout, int64_t room, int64_t panel)
      : bases_(words + panel * layout.panel_words()), codes_(bases_ + kPanel) {
    const uint32_t* starts = words + layout.starts() + panel;
    const auto* all = reinterpret_cast<const Exception*>(words + layout.exceptions());
    exception_ = all + std::min<int64_t>(starts[0], room);
    end_ = all + std::min<int64_t>(starts[1], room);
    __builtin_prefetch(starts + 16);
    __builtin_prefetch(end_ + 8);
  }

  // Writes the next chunk as it would be in bfloat16.
  JAXRT_INLINE void expand(BFloat16* chunk) {
    decode([&](int row, int v, Bits pairs) JAXRT_INLINED {
      std::memcpy(chunk + 2 * (row * kPanel + v * kFloats), &pairs, sizeof pairs);
    });
    for (; __builtin_expect(is_due(done_), 0); ++exception_) {
      chunk[exception_->place % kChunkSize].bits = exception_->bits;
    }
  }

  // Only a chunk with an exception goes through memory.
  template <class Use> JAXRT_INLINE void read(Use use) {
    if (__builtin_expect(!is_due(done_ + kChunkSize), 1)) return decode(use);
    // Else the compiler decodes the whole chunk ahead of the branch, into registers that are not there.
    JAXRT_BARRIER;
    alignas(64) BFloat16 chunk[kChunkSize];
    expand(chunk);
    PairReader(chunk).read(use);
  }

  // Writes the first `depth` values of one column of the panel, as the bits of float32.
  void widen_column(int column, int64_t depth, uint32_t* out) const {
    const uint32_t* from = codes_ + column;
    for (int64_t k = 0; k < depth; k += 8, from += 3 * kPanel) {
      const uint32_t a = from[0], b = from[kPanel], c = from[2 * kPanel];
      const uint32_t codes[] = {a & kOwnBits, b & kOwnBits, c & kOwnBits, fourth_code(a, b, c)};
      for (int i = 0; i < 8 && k + i < depth; ++i) out[k + i] = (codes[i / 2] + bases_[column]) >> i % 2 * 16 << 16;
    }
    for (const Exception* exception = exception_; exception < end_; ++exception) {
      const uint32_t place = exception->place, k = place / (2 * kPanel) * 2 + place % 2;
      if (int(place / 2 % kPanel) == column && k < depth) out[k] = exception->bits << 16;
    }
  }

 private:
  JAXRT_INLINE bool is_due(int64_t end) const { return exception_ < end_ && exception_->place < end; }

  template <class Use> JAXRT_INLINE void decode(Use use) {
    JAXRT_UNROLL for (int group = 0; group < kChunk / 8; ++group) {
      JAXRT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const uint32_t* from = codes_ + group * 3 * kPanel + v * kFloats;
        const Bits a = read_as<Bits>(from), b = read_as<Bits>(from + kPanel),
                   c = read_as<Bits>(from + 2 * kPanel);
        const Bits codes[] = {a & kOwnBits, b & kOwnBits, c & kOwnBits, fourth_code(a, b, c)};
        const Bits base = read_as<Bits>(bases_ + v * kFloats);
        JAXRT_UNROLL for (int row = 0; row < 4; ++row) use(group * 4 + row, v, codes[row] + base);
        JAXRT_BARRIER;
      }
    }
    codes_ += kChunkSize * 3 / 8;
    done_ += kChunkSize;
  }

  const uint32_t *bases_, *codes_;
  const Exception *exception_, *end_;
  int64_t done_ = 0;
};

// Writes a whole panel as it would be in bfloat16.
inline void expand(CompactReader panel, int64_t chunks, BFloat16* out) {
  for (int64_t chunk = 0; chunk < chunks; ++chunk) panel.expand(out + chunk * kChunkSize);
}

}  // namespace jaxrt::products
