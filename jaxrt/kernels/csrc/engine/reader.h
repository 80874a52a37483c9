// Reads the 64-bit words that programs, bundles and states are written in. jaxrt/native/words.py writes them.
#pragma once

#include <cstring>

#include "call.h"

namespace jaxrt {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

inline uint64_t checksum(const void* data, int64_t words) {
  uint64_t sum = 0;
  for (int64_t i = 0; i < words; ++i) {
    uint64_t word;
    std::memcpy(&word, static_cast<const char*>(data) + 8 * i, 8);
    word = (word + 1) * ((2 * static_cast<uint64_t>(i) + 1) * 0x9e3779b97f4a7c15);
    sum += word ^ word >> 32;
  }
  return sum;
}

class Reader {
 public:
  explicit Reader(Span<int64_t> words) : words_(words) {}

  bool is_done() const { return at_ == words_.size; }

  int64_t word() { return *take(1); }

  int64_t between(int64_t least, int64_t most) {
    const int64_t value = word();
    require(least <= value && value <= most, "a number is out of range");
    return value;
  }

  int64_t size() { return between(0, kMostSize); }

  // How many items follow, each of at least one word.
  int64_t count() { return between(0, words_.size - at_ - 1); }

  jaxrt_dtype dtype() { return static_cast<jaxrt_dtype>(between(JAXRT_F32, JAXRT_C128)); }

  Span<int64_t> numbers() {
    const int64_t size = count();
    return {take(size), size};
  }

  Span<int64_t> shape() {
    const Span<int64_t> dims = numbers();
    int64_t reach = 16;
    for (int64_t dim : dims) reach = times(reach, dim == 0 ? 1 : dim);
    return dims;
  }

  const void* bytes(int64_t size) { return take(ceil_div(size, 8)); }

  // A zero follows its last character.
  std::string_view text() {
    const int64_t length = size();
    const char* characters = static_cast<const char*>(bytes(length + 1));
    require(characters[length] == 0, "a text has no end");
    return {characters, static_cast<size_t>(length)};
  }

 private:
  const int64_t* take(int64_t count) {
    require(count <= words_.size - at_, "it ends too soon");
    at_ += count;
    return words_.data + at_ - count;
  }

  Span<int64_t> words_;
  int64_t at_ = 0;
};

}  // namespace jaxrt
