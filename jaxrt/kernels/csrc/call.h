// One call of a kernel: its checked buffers, its attributes and its threads.
//
//   JAXRT_KERNEL(twice) {
//     const Buffer x = call.input(0), y = call.output(0);
//     require(x.size() == y.size(), "x and y differ in size");
//     const float* from = x.data<float>();
//     float* to = y.data<float>();
//     call.parallel(x.size(), [&](int64_t i) { to[i] = 2 * from[i]; });
//   }
//
// A bundle rehearses each call when it opens: every pointer is then null, and no task runs. So outside its
// tasks a kernel touches no data, makes all of its checks, and asks for the same memory whatever the data.
// Tasks cannot fail. They take attributes as checked, and trust nothing that they read from a buffer.
// Only the state of a JAXRT_PREPARED_KERNEL may allocate. List a new kernel in runtime/kernels.cc.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string_view>
#include <type_traits>
#include <vector>

#include "dtypes.h"
#include "runtime/abi.h"

namespace jaxrt {

inline void require(bool condition, const char* problem) {
  if (__builtin_expect(!condition, 0)) throw jaxrt_refusal{problem};
}

template <class T> inline constexpr jaxrt_dtype kDtype = {};
template <> inline constexpr jaxrt_dtype kDtype<bool> = JAXRT_BOOL;
template <> inline constexpr jaxrt_dtype kDtype<char> = JAXRT_U8;
template <> inline constexpr jaxrt_dtype kDtype<int8_t> = JAXRT_I8;
template <> inline constexpr jaxrt_dtype kDtype<uint8_t> = JAXRT_U8;
template <> inline constexpr jaxrt_dtype kDtype<int16_t> = JAXRT_I16;
template <> inline constexpr jaxrt_dtype kDtype<uint16_t> = JAXRT_U16;
template <> inline constexpr jaxrt_dtype kDtype<int32_t> = JAXRT_I32;
template <> inline constexpr jaxrt_dtype kDtype<uint32_t> = JAXRT_U32;
template <> inline constexpr jaxrt_dtype kDtype<int64_t> = JAXRT_I64;
template <> inline constexpr jaxrt_dtype kDtype<uint64_t> = JAXRT_U64;
template <> inline constexpr jaxrt_dtype kDtype<float> = JAXRT_F32;
template <> inline constexpr jaxrt_dtype kDtype<double> = JAXRT_F64;
template <> inline constexpr jaxrt_dtype kDtype<BFloat16> = JAXRT_BF16;
template <> inline constexpr jaxrt_dtype kDtype<Float16> = JAXRT_F16;

inline int64_t item_bytes(jaxrt_dtype dtype) {
  constexpr int8_t kBytes[] = {0, 4, 8, 2, 2, 1, 1, 2, 4, 8, 1, 2, 4, 8, 8, 16};
  return kBytes[dtype];
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// No buffer has more elements, and no working memory more bytes.
inline constexpr int64_t kMostSize = int64_t{1} << 40;

// The product of sizes that a file may have made up.
inline int64_t times(int64_t a, int64_t b) {
  int64_t product = 0;
  require(a >= 0 && b >= 0 && !__builtin_mul_overflow(a, b, &product) && product <= kMostSize,
          "a size is out of range");
  return product;
}

// A std::vector whose code belongs to this instruction set, even for a `T` that others use.
template <class T> struct Allocator : std::allocator<T> {
  Allocator() = default;
  template <class U> Allocator(const Allocator<U>&) {}
  template <class U> struct rebind {
    using other = Allocator<U>;
  };
};
template <class T> using Vector = std::vector<T, Allocator<T>>;

// A dense row-major array.
class Buffer {
 public:
  explicit Buffer(const jaxrt_buffer* raw) : raw_(raw) {}

  int64_t rank() const { return raw_->rank; }
  jaxrt_dtype dtype() const { return raw_->dtype; }

  // A negative axis counts from the end.
  int64_t dim(int64_t axis) const {
    require(-rank() <= axis && axis < rank(), "a buffer has too few axes");
    return raw_->dims[axis < 0 ? axis + rank() : axis];
  }

  int64_t size() const {
    int64_t size = 1;
    for (int64_t axis = 0; axis < rank(); ++axis) size *= raw_->dims[axis];
    return size;
  }

  bool has_shape(std::initializer_list<int64_t> shape) const {
    return std::equal(shape.begin(), shape.end(), raw_->dims, raw_->dims + rank());
  }

  template <class T> bool holds() const { return raw_->dtype == kDtype<T>; }

  void* bytes() const { return raw_->data; }

  template <class T> T* data() const {
    require(holds<T>(), "a buffer has the wrong dtype");
    return static_cast<T*>(raw_->data);
  }

 private:
  const jaxrt_buffer* raw_;
};

template <class T> struct Span {
  const T* data;
  int64_t size;

  const T* begin() const { return data; }
  const T* end() const { return data + size; }
  T operator[](int64_t i) const {
    require(0 <= i && i < size, "an attribute is too short");
    return data[i];
  }
};

using Worker = jaxrt_worker;

class Call {
 public:
  explicit Call(const jaxrt_call& raw) : raw_(raw) {}

  int64_t inputs() const { return raw_.inputs; }
  int64_t outputs() const { return raw_.outputs; }

  Buffer input(int64_t i) const {
    require(0 <= i && i < inputs(), "an input is missing");
    return Buffer(raw_.buffers + i);
  }

  Buffer output(int64_t i) const {
    require(0 <= i && i < outputs(), "an output is missing");
    return Buffer(raw_.buffers + inputs() + i);
  }

  // From Python, an int is an int64_t, a bool a bool, and a np.float32 a float.
  template <class T = int64_t> T scalar(std::string_view name) const {
    if constexpr (std::is_same_v<T, bool>) return find<uint8_t>(name, JAXRT_BOOL)[0] != 0;
    else return array<T>(name)[0];
  }

  // From Python, a NumPy vector of that dtype.
  template <class T = int64_t> Span<T> array(std::string_view name) const { return find<T>(name, kDtype<T>); }

  std::string_view text(std::string_view name) const {
    const Span<char> found = array<char>(name);
    return {found.data, static_cast<size_t>(found.size)};
  }

  int threads() const { return raw_.host->threads; }

  // Working memory for all tasks, aligned to a cache line. A call may ask once.
  template <class T> T* shared(int64_t count) const {
    return static_cast<T*>(raw_.host->shared(raw_.host, times(count, sizeof(T))));
  }

  // Runs task(i, worker) for each i below `count`, where `worker.memory` has `bytes`. Each thread starts on
  // its own run of neighbouring tasks.
  template <class Task> void parallel(int64_t count, int64_t bytes, const Task& task) const {
    const auto run = [](const void* f, int64_t i, Worker& own) { (*static_cast<const Task*>(f))(i, own); };
    raw_.host->parallel(raw_.host, count, times(bytes, 1), run, &task);
  }

  template <class Task> void parallel(int64_t count, const Task& task) const {
    parallel(count, 0, [&](int64_t i, Worker&) { task(i); });
  }

  template <class Task> void once(const Task& task) const {
    parallel(1, 0, [&](int64_t, Worker&) { task(); });
  }

 private:
  template <class T> Span<T> find(std::string_view name, jaxrt_dtype dtype) const {
    for (const jaxrt_attribute* a = raw_.attributes; a < raw_.attributes + raw_.attribute_count; ++a) {
      if (name != std::string_view(a->name, a->name_size)) continue;
      require(a->dtype == dtype, "an attribute has the wrong dtype");
      return {static_cast<const T*>(a->data), a->size};
    }
    throw jaxrt_refusal{"an attribute is missing"};
  }

  const jaxrt_call& raw_;
};

}  // namespace jaxrt

#define JAXRT_EXPORT extern "C" JAXRT_API

// Defines the kernel that Python calls by `name`. Its body sees `call`. Use it outside any namespace.
#define JAXRT_KERNEL(name)                                                                                \
  static void name##_body(const jaxrt::Call& call);                                                       \
  static void name##_run(const jaxrt_call& raw) { name##_body(jaxrt::Call(raw)); }                        \
  namespace jaxrt {                                                                                       \
  extern const jaxrt_kernel name##_kernel = {name##_run, nullptr, nullptr};                               \
  }                                                                                                       \
  static void name##_body(const jaxrt::Call& call)

// The body also sees `state`, a `State(call)` that was built once, from the attributes alone.
#define JAXRT_PREPARED_KERNEL(name, State)                                                                \
  static void name##_body(const jaxrt::Call& call, const State& state);                                   \
  static void name##_run(const jaxrt_call& raw) {                                                         \
    name##_body(jaxrt::Call(raw), *static_cast<const State*>(raw.state));                                 \
  }                                                                                                       \
  static void* name##_prepare(const jaxrt_call& raw) { return new State(jaxrt::Call(raw)); }              \
  static void name##_release(void* state) { delete static_cast<State*>(state); }                          \
  namespace jaxrt {                                                                                       \
  extern const jaxrt_kernel name##_kernel = {name##_run, name##_prepare, name##_release};                 \
  }                                                                                                       \
  static void name##_body(const jaxrt::Call& call, const State& state)
