// The one function that XLA calls. Its attribute `kernel` names a kernel, or is "program" for a whole step.
//
// This uses XLA's C interface, which compiles in a fraction of the time that its C++ one takes.
#include <deque>
#include <optional>
#include <string>

#include "engine/program.h"
#include "runtime/kernels.h"
#include "xla/team.h"

namespace jaxrt {
namespace {

jaxrt_dtype dtype_of(XLA_FFI_DataType dtype) {
  switch (dtype) {
    case XLA_FFI_DataType_F32: return JAXRT_F32;
    case XLA_FFI_DataType_F64: return JAXRT_F64;
    case XLA_FFI_DataType_F16: return JAXRT_F16;
    case XLA_FFI_DataType_BF16: return JAXRT_BF16;
    case XLA_FFI_DataType_PRED: return JAXRT_BOOL;
    case XLA_FFI_DataType_S8: return JAXRT_I8;
    case XLA_FFI_DataType_S16: return JAXRT_I16;
    case XLA_FFI_DataType_S32: return JAXRT_I32;
    case XLA_FFI_DataType_S64: return JAXRT_I64;
    case XLA_FFI_DataType_U8: return JAXRT_U8;
    case XLA_FFI_DataType_U16: return JAXRT_U16;
    case XLA_FFI_DataType_U32: return JAXRT_U32;
    case XLA_FFI_DataType_U64: return JAXRT_U64;
    case XLA_FFI_DataType_C64: return JAXRT_C64;
    case XLA_FFI_DataType_C128: return JAXRT_C128;
    default: throw jaxrt_refusal{"a buffer has the wrong dtype"};
  }
}

// One place that a compiled program calls from. XLA builds it when it loads the program.
class Site {
 public:
  explicit Site(const XLA_FFI_Attrs& all) {
    Vector<jaxrt_attribute> attributes;
    for (int64_t i = 0; i < all.size; ++i) attributes.push_back(kept(all, i));
    const jaxrt_call raw{nullptr, 0, 0, attributes.data(), all.size, nullptr, nullptr};
    const std::string_view kernel = Call(raw).text("kernel"), instructions = Call(raw).text("instructions");
    if (kernel == "program") {
      program_.emplace(Reader(Call(raw).array("words")), instructions);
      lent_ = Call(raw).scalar("lent");
    } else {
      kernel_.emplace(find_kernel(instructions, kernel), std::move(attributes));
    }
  }

  void run(const XLA_FFI_CallFrame* frame) const {
    thread_local Vector<jaxrt_buffer> memory;
    const int64_t inputs = frame->args.size, count = inputs + frame->rets.size;
    memory.resize(count + (program_ ? program_->most_buffers() : 0));
    jaxrt_buffer* buffers = memory.data();
    for (int64_t i = 0; i < count; ++i) {
      const auto* raw = static_cast<XLA_FFI_Buffer*>(i < inputs ? frame->args.args[i] : frame->rets.rets[i - inputs]);
      buffers[i] = {raw->data, dtype_of(raw->dtype), static_cast<int>(raw->rank), raw->dims};
    }
    XlaTeam team(frame);
    if (kernel_) return kernel_->run(buffers, inputs, count - inputs, &team);

    // The first operand has the addresses of the first spaces, and each other buffer is a space.
    thread_local Vector<char*> spaces;
    spaces.resize(program_->spaces().size());
    require(inputs > 0 && lent_ >= 0 && lent_ + count - 1 == static_cast<int64_t>(spaces.size()) &&
                Buffer(buffers).size() >= 2 * lent_,
            "the number of buffers is wrong");
    for (int64_t i = 0; i < lent_; ++i) {
      spaces[i] = reinterpret_cast<char*>(static_cast<const uint64_t*>(buffers[0].data)[i]);
    }
    for (int64_t i = 1; i < count; ++i) {
      const Buffer buffer(buffers + i);
      require(buffer.size() * item_bytes(buffer.dtype()) == program_->spaces()[lent_ + i - 1].bytes,
              "a buffer has the wrong size");
      spaces[lent_ + i - 1] = static_cast<char*>(buffer.bytes());
    }
    program_->run(spaces.data(), buffers + count, &team);
  }

 private:
  const void* kept(const void* data, size_t bytes) {
    void* copy = memory_.emplace_back(bytes / 8 + 1).data();
    return bytes ? std::memcpy(copy, data, bytes) : copy;
  }

  jaxrt_attribute kept(const XLA_FFI_Attrs& all, int64_t i) {
    const XLA_FFI_ByteSpan& name = *all.names[i];
    jaxrt_attribute found{static_cast<const char*>(kept(name.ptr, name.len)), static_cast<int64_t>(name.len),
                          JAXRT_U8, nullptr, 1};
    if (all.types[i] == XLA_FFI_AttrType_SCALAR) {
      const auto* scalar = static_cast<const XLA_FFI_Scalar*>(all.attrs[i]);
      found.dtype = dtype_of(scalar->dtype), found.data = scalar->value;
    } else if (all.types[i] == XLA_FFI_AttrType_ARRAY) {
      const auto* array = static_cast<const XLA_FFI_Array*>(all.attrs[i]);
      found.dtype = dtype_of(array->dtype), found.data = array->data, found.size = array->size;
    } else {
      require(all.types[i] == XLA_FFI_AttrType_STRING, "an attribute has the wrong dtype");
      const auto* text = static_cast<const XLA_FFI_ByteSpan*>(all.attrs[i]);
      found.data = text->ptr, found.size = text->len;
    }
    found.data = kept(found.data, found.size * item_bytes(found.dtype));
    return found;
  }

  std::deque<Vector<int64_t>> memory_;
  std::optional<Prepared> kernel_;
  std::optional<Program> program_;
  int64_t lent_ = 0;
};

XLA_FFI_TypeId site_type{};

XLA_FFI_Error* describe(XLA_FFI_CallFrame* frame) {
  // Each copy of this library in a process needs a name of its own.
  static const std::string name = "jaxrt." + std::to_string(reinterpret_cast<uintptr_t>(&site_type));
  static const XLA_FFI_TypeInfo info{XLA_FFI_TypeInfo_STRUCT_SIZE, nullptr,
                                     [](void* site) { delete static_cast<Site*>(site); }};
  XLA_FFI_Type_Register_Args args{XLA_FFI_Type_Register_Args_STRUCT_SIZE, nullptr, {name.data(), name.size()},
                                  &site_type, &info};
  static XLA_FFI_Error* const refusal = frame->api->XLA_FFI_Type_Register(&args);
  // Only the oldest parts of the interface are used, so headers newer than jaxlib do no harm.
  const int minor = std::min(XLA_FFI_API_MINOR, frame->api->api_version.minor_version);
  XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
  metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, minor};
  metadata->traits = 0;
  metadata->state_type_id = site_type;
  return refusal;
}

void instantiate(XLA_FFI_CallFrame* frame) {
  auto site = std::make_unique<Site>(frame->attrs);
  XLA_FFI_State_Set_Args args{XLA_FFI_State_Set_Args_STRUCT_SIZE, nullptr, frame->ctx,
                              XLA_FFI_ExecutionStage_INSTANTIATE, &site_type, site.get()};
  require(frame->api->XLA_FFI_State_Set(&args) == nullptr, "XLA refused the kernel's state");
  site.release();
}

void execute(XLA_FFI_CallFrame* frame) {
  XLA_FFI_State_Get_Args args{XLA_FFI_State_Get_Args_STRUCT_SIZE, nullptr, frame->ctx,
                              XLA_FFI_ExecutionStage_INSTANTIATE, &site_type, nullptr};
  require(frame->api->XLA_FFI_State_Get(&args) == nullptr, "XLA has lost the kernel's state");
  static_cast<const Site*>(args.state)->run(frame);
}

XLA_FFI_Error* error(XLA_FFI_CallFrame* frame, const char* problem) {
  const std::string message = std::string("a jaxrt kernel refused its call: ") + problem;
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message.c_str(),
                                 XLA_FFI_Error_Code_INVALID_ARGUMENT};
  return frame->api->XLA_FFI_Error_Create(&args);
}

}  // namespace
}  // namespace jaxrt

JAXRT_EXPORT XLA_FFI_Error* jaxrt_xla_call(XLA_FFI_CallFrame* frame) {
  using namespace jaxrt;
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) return describe(frame);
  try {
    frame->stage == XLA_FFI_ExecutionStage_INSTANTIATE ? instantiate(frame) : execute(frame);
    return nullptr;
  } catch (const jaxrt_refusal& refusal) {
    return error(frame, refusal.problem);
  } catch (const std::exception& failure) {
    return error(frame, failure.what());
  }
}
