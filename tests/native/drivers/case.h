// A bundle with inputs and the eager model's results for them, as cases.py writes it.
#pragma once

#include <jaxrt.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

inline void check(bool condition, const char* what, const char* file, int line) {
  if (condition) return;
  std::fflush(stdout);
  std::fprintf(stderr, "%s:%d: failed: %s\nThe last error was: %s\n", file, line, what, jaxrt_last_error());
  std::_Exit(1);
}

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == JAXRT_OK)

using Words = std::vector<int64_t>;

inline int64_t item_bytes(jaxrt_dtype dtype) {
  constexpr int8_t kBytes[] = {0, 4, 8, 2, 2, 1, 1, 2, 4, 8, 1, 2, 4, 8, 8, 16};
  return kBytes[dtype];
}

struct Array {
  jaxrt_dtype dtype;
  Words shape;
  std::vector<char> data;

  jaxrt_tensor tensor() const {
    jaxrt_tensor tensor{const_cast<char*>(data.data()), data.size(), dtype, int(shape.size()), {}};
    std::copy(shape.begin(), shape.end(), tensor.shape);
    return tensor;
  }

  Array slice(int axis, int64_t first, int64_t count) const {
    Array part{dtype, shape, {}};
    part.shape[axis] = count;
    int64_t inner = item_bytes(dtype);
    for (size_t a = axis + 1; a < shape.size(); ++a) inner *= shape[a];
    for (size_t at = 0; at < data.size(); at += shape[axis] * inner) {
      const char* from = data.data() + at + first * inner;
      part.data.insert(part.data.end(), from, from + count * inner);
    }
    return part;
  }
};

using Arrays = std::vector<Array>;

struct Take {
  Arrays inputs, outputs;
  std::vector<Arrays> faults;
};

inline Words read_words(const std::string& path) {
  FILE* file = std::fopen(path.c_str(), "rb");
  CHECK(file && std::fseek(file, 0, SEEK_END) == 0);
  Words words(std::ftell(file) / 8);
  std::rewind(file);
  CHECK(std::fread(words.data(), 8, words.size(), file) == words.size());
  std::fclose(file);
  return words;
}

class Case {
 public:
  explicit Case(const std::string& path)
      : bundle_path(path.substr(0, path.rfind('.')) + ".jaxrt"), words_(read_words(path)) {
    takes.resize(next());
    for (Take& take : takes) {
      take.inputs = arrays(), take.outputs = arrays();
      for (int64_t left = next(); left > 0; --left) take.faults.push_back(arrays());
    }
    CHECK(!takes.empty() && at_ == words_.size());
  }

  const char* name() const { return bundle_path.c_str() + (bundle_path.rfind('/') + 1); }

  const std::string bundle_path;
  std::vector<Take> takes;

 private:
  int64_t next() { return words_.at(at_++); }

  Arrays arrays() {
    Arrays found(next());
    for (Array& array : found) {
      array.dtype = jaxrt_dtype(next());
      for (int64_t left = next(); left > 0; --left) array.shape.push_back(next());
      const int64_t bytes = next();
      const char* data = reinterpret_cast<const char*>(words_.data() + at_);
      array.data.assign(data, data + bytes), at_ += (bytes + 7) / 8;
    }
    return found;
  }

  const Words words_;
  size_t at_ = 0;
};
