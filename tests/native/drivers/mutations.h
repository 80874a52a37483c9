// Seeded damage to the words of a bundle or a state, with the checksum mended so that it gets past that.
#pragma once

#include <algorithm>
#include <limits>
#include <map>
#include <random>

#include "case.h"
#include "engine/reader.h"
#include "runtime/kernels.h"

// A sound bundle's words, and where among them each kernel is called.
struct Original {
  static constexpr int64_t kIndex = 6;

  struct Range {
    int64_t begin, end;
  };

  explicit Original(const std::string& path) : words(read_words(path)) {
    // The library does not read the notes, which come first.
    index = {kIndex + 2 + words[kIndex] / 8, kIndex + words[3]};
    std::map<std::string_view, std::vector<Range>> by_name;
    for (int64_t at = index.end - 5, end = index.end; at >= index.begin; --at) {
      if (words[at] <= 0 || words[at] > 32) continue;
      const std::string_view name(reinterpret_cast<const char*>(&words[at + 1]), words[at]);
      if (jaxrt::find_kernel("portable", name)) by_name[name].push_back({at + 2, end}), end = at;
    }
    for (const auto& entry : by_name) calls.push_back(entry.second);
    CHECK(!calls.empty());
  }

  const Words words;
  Range index;
  std::vector<std::vector<Range>> calls;
};

class Mutator {
 public:
  explicit Mutator(uint64_t seed) : random_(seed) {}

  int64_t below(int64_t limit) { return random_() % limit; }

  template <class T> T near(T old) {
    constexpr int kBits = 8 * sizeof(T);
    const uint64_t bits = old, power = uint64_t{1} << below(kBits);
    switch (below(12)) {
      case 0: case 1: return bits + 1;
      case 2: case 3: return bits - 1;
      case 4: return bits + (below(17) - 8) * (uint64_t{4} << below(5));
      case 5: return bits * 2;
      case 6: return old / 2;
      case 7: return bits ^ power;
      case 8: return power - below(2);
      case 9: return below(2) ? std::numeric_limits<T>::max() : std::numeric_limits<T>::min();
      default: return below(10) - 1;
    }
  }

  Words damaged(const Original& original) {
    constexpr int64_t kIndex = Original::kIndex;
    Words words = original.words;
    const int64_t size = words[3], weights = words[4] / 8, end = words.size();
    // The machine's code is most of an index, so half of the time each kernel gets an equal chance.
    const auto& calls = original.calls[below(original.calls.size())];
    const Original::Range range = below(2) ? original.index : calls[below(calls.size())];
    for (int64_t left = below(4) ? 1 : 2 + below(4); left > 0; --left) {
      damage(words.data() + range.begin, range.end - range.begin);
    }
    // Weights hold indices too.
    for (int64_t left = below(8) || weights == end ? 0 : 32; left > 0; --left) {
      damage(words.data() + weights, end - weights);
    }
    words[5] = jaxrt::checksum(words.data() + kIndex, size);
    if (!below(64)) damage(words.data(), kIndex);
    if (!below(64)) words = Words(words.begin(), words.begin() + 1 + below(below(2) ? 8 : end - 1));
    return words;
  }

  void damage_state(std::vector<char>& state) {
    constexpr int64_t kChecked = 3, kPosition = 6, kHeader = 12;
    Words words(state.size() / 8);
    std::memcpy(words.data(), state.data(), state.size());
    if (below(2)) damage(words.data() + kPosition, kHeader - kPosition);
    for (int64_t left = below(8); left > 0 && words.size() > kHeader; --left) {
      // Counters and positions lie at either end, around the caches.
      const int64_t body = words.size() - kHeader, count = below(2) ? body : std::min<int64_t>(body, 8);
      damage(words.data() + kHeader + below(2) * (body - count), count);
    }
    if (!below(16)) words.resize(words.size() + below(7) - 3);
    words[2] = jaxrt::checksum(words.data() + kChecked, words.size() - kChecked);
    if (!below(16)) damage(words.data(), kPosition);
    const char* bytes = reinterpret_cast<const char*>(words.data());
    state = std::vector<char>(bytes, bytes + (below(16) ? 8 * words.size() : 1 + below(8 * words.size())));
  }

 private:
  void damage(int64_t* words, int64_t count) {
    if (below(3)) damage_as<int64_t>(words, count);
    else damage_as<int32_t>(words, 2 * count);
  }

  template <class T> void damage_as(void* data, int64_t count) {
    using Number [[gnu::may_alias]] = T;
    Number* numbers = static_cast<Number*>(data);
    int64_t at = below(count);
    // Most zeros are strides that nothing uses, and most long numbers are text or two shorter ones.
    for (int tries = below(16); tries > 0 && (!numbers[at] || numbers[at] >> 24); --tries) at = below(count);
    const T old = numbers[at], other = numbers[std::clamp<int64_t>(at + below(65) - 32, 0, count - 1)];
    const T fresh = below(6) ? near(old) : other;
    // A size must change in all of a call's buffers and attributes at once to get past the call's checks.
    const int64_t reach = below(4) || old < 2 ? 0 : int64_t{8} << below(6);
    for (int64_t i = std::max<int64_t>(at - reach, 0); i <= std::min(at + reach, count - 1); ++i) {
      if (numbers[i] == old) numbers[i] = fresh;
    }
  }

  std::mt19937_64 random_;
};
