// One call of a kernel from XLA: its checked buffers, its attributes and its threads.
//
//   JAXRT_KERNEL(twice) {
//     const Buffer x = call.input(0), y = call.output(0);
//     require(x.size() == y.size(), "x and y differ in size");
//     const float* from = x.data<float>();
//     float* to = y.data<float>();
//     call.parallel(x.size(), [&](int64_t i) { to[i] = 2 * from[i]; });
//   }
//
// This uses XLA's C interface, which compiles in a fraction of the time that its C++ one takes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>

#include "dtypes.h"
#include "runtime/runtime.h"

namespace jaxrt {

// Ends the kernel with an error that reaches Python. Check everything before `Call::parallel`.
inline void require(bool condition, const char* problem) {
  if (__builtin_expect(!condition, 0)) throw std::invalid_argument(problem);
}

template <class T> inline constexpr XLA_FFI_DataType kDtype = XLA_FFI_DataType_INVALID;
template <> inline constexpr XLA_FFI_DataType kDtype<bool> = XLA_FFI_DataType_PRED;
template <> inline constexpr XLA_FFI_DataType kDtype<int8_t> = XLA_FFI_DataType_S8;
template <> inline constexpr XLA_FFI_DataType kDtype<uint8_t> = XLA_FFI_DataType_U8;
template <> inline constexpr XLA_FFI_DataType kDtype<int32_t> = XLA_FFI_DataType_S32;
template <> inline constexpr XLA_FFI_DataType kDtype<uint32_t> = XLA_FFI_DataType_U32;
template <> inline constexpr XLA_FFI_DataType kDtype<int64_t> = XLA_FFI_DataType_S64;
template <> inline constexpr XLA_FFI_DataType kDtype<uint64_t> = XLA_FFI_DataType_U64;
template <> inline constexpr XLA_FFI_DataType kDtype<float> = XLA_FFI_DataType_F32;
template <> inline constexpr XLA_FFI_DataType kDtype<double> = XLA_FFI_DataType_F64;
template <> inline constexpr XLA_FFI_DataType kDtype<BFloat16> = XLA_FFI_DataType_BF16;
template <> inline constexpr XLA_FFI_DataType kDtype<Float16> = XLA_FFI_DataType_F16;

// A dense row-major array.
class Buffer {
 public:
  explicit Buffer(const XLA_FFI_Buffer* raw) : raw_(raw) {}

  int64_t rank() const { return raw_->rank; }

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
  const XLA_FFI_Buffer* raw_;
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

class Call {
 public:
  explicit Call(const XLA_FFI_CallFrame* frame) : frame_(frame) {}

  const XLA_FFI_CallFrame* frame() const { return frame_; }

  int64_t inputs() const { return frame_->args.size; }
  int64_t outputs() const { return frame_->rets.size; }

  Buffer input(int64_t i) const {
    require(0 <= i && i < inputs(), "an input is missing");
    return Buffer(static_cast<const XLA_FFI_Buffer*>(frame_->args.args[i]));
  }

  Buffer output(int64_t i) const {
    require(0 <= i && i < outputs(), "an output is missing");
    return Buffer(static_cast<const XLA_FFI_Buffer*>(frame_->rets.rets[i]));
  }

  // From Python, an int is an int64_t, a bool a bool, and a np.float32 a float.
  template <class T = int64_t> T scalar(std::string_view name) const {
    const auto* found = static_cast<const XLA_FFI_Scalar*>(attribute(name, XLA_FFI_AttrType_SCALAR));
    require(found->dtype == kDtype<T>, "an attribute has the wrong dtype");
    return *static_cast<const T*>(found->value);
  }

  // From Python, a NumPy vector of that dtype.
  template <class T = int64_t> Span<T> array(std::string_view name) const {
    const auto* found = static_cast<const XLA_FFI_Array*>(attribute(name, XLA_FFI_AttrType_ARRAY));
    require(found->dtype == kDtype<T>, "an attribute has the wrong dtype");
    return {static_cast<const T*>(found->data), static_cast<int64_t>(found->size)};
  }

  std::string_view text(std::string_view name) const {
    const auto* found = static_cast<const XLA_FFI_ByteSpan*>(attribute(name, XLA_FFI_AttrType_STRING));
    return {found->ptr, found->len};
  }

  int threads() const { return jaxrt_threads(frame_); }

  // Runs task(i) for each i below `count`. Each thread starts on its own run of neighbouring tasks.
  template <class Task> void parallel(int64_t count, const Task& task) const {
    if (count == 1) return task(0);
    const auto run = [](const void* closure, int64_t i) { (*static_cast<const Task*>(closure))(i); };
    if (!jaxrt_parallel(frame_, count, run, &task)) throw std::runtime_error("a task failed");
  }

 private:
  const void* attribute(std::string_view name, XLA_FFI_AttrType type) const {
    const XLA_FFI_Attrs& all = frame_->attrs;
    for (int64_t i = 0; i < all.size; ++i) {
      if (all.types[i] == type && name == std::string_view(all.names[i]->ptr, all.names[i]->len)) {
        return all.attrs[i];
      }
    }
    throw std::invalid_argument("the attribute `" + std::string(name) + "` is missing");
  }

  const XLA_FFI_CallFrame* frame_;
};

// Working memory that only grows, aligned to a cache line. Declare it `static thread_local`.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() { operator delete(data_, kAlignment); }

  // Room for `count` values. What an earlier call returned is no longer valid.
  template <class T> T* get(int64_t count) {
    const size_t bytes = count * sizeof(T);
    if (bytes > bytes_) {
      void* larger = operator new(bytes, kAlignment);
      operator delete(data_, kAlignment);
      data_ = larger;
      bytes_ = bytes;
    }
    return static_cast<T*>(data_);
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  void* data_ = nullptr;
  size_t bytes_ = 0;
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

inline XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame, const char* name, void (*kernel)(const Call&)) {
  if (frame->extension_start != nullptr && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    // Only the oldest parts of the interface are used, so headers newer than jaxlib do no harm.
    const int minor = std::min(XLA_FFI_API_MINOR, frame->api->api_version.minor_version);
    XLA_FFI_Metadata* metadata =
        reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, minor};
    metadata->traits = 0;
    metadata->state_type_id = XLA_FFI_UNKNOWN_TYPE_ID;
    return nullptr;
  }
  try {
    kernel(Call(frame));
    return nullptr;
  } catch (const std::exception& error) {
    const std::string message = std::string("jaxrt kernel `") + name + "`: " + error.what();
    XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message.c_str(),
                                   XLA_FFI_Error_Code_INVALID_ARGUMENT};
    return frame->api->XLA_FFI_Error_Create(&args);
  }
}

}  // namespace jaxrt

// Defines the kernel that Python calls by `name`. Its body sees `call`.
#define JAXRT_KERNEL(name)                                             \
  static void name##_kernel(const jaxrt::Call& call);                  \
  JAXRT_EXPORT XLA_FFI_Error* jaxrt_##name(XLA_FFI_CallFrame* frame) { \
    return jaxrt::handle(frame, #name, name##_kernel);                 \
  }                                                                    \
  static void name##_kernel(const jaxrt::Call& call)

// Does nothing. The loader registers it to learn whether jaxlib accepts this library.
JAXRT_KERNEL(probe) {}
