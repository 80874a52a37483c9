// Kernels that prepare something once for each place that a compiled program calls them from.
//
//   JAXRT_STATEFUL_KERNEL(name, State) { ... `call` and `state` ... }
//
// XLA builds `State(call)` from the attributes when it loads the program, and frees it with the program.
#pragma once

#include <memory>

#include "call.h"

namespace jaxrt {

template <class State> class Stateful {
 public:
  static XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame, const char* name, void (*kernel)(const Call&)) {
    if (frame->extension_start != nullptr && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
      static XLA_FFI_Error* const refusal = register_type(frame->api);
      if (refusal != nullptr) return refusal;
      jaxrt::handle(frame, name, kernel);
      reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata->state_type_id = type_;
      return nullptr;
    }
    return jaxrt::handle(frame, name, frame->stage == XLA_FFI_ExecutionStage_INSTANTIATE ? create : kernel);
  }

  static const State& get(const Call& call) {
    XLA_FFI_State_Get_Args args{XLA_FFI_State_Get_Args_STRUCT_SIZE, nullptr, call.frame()->ctx,
                                XLA_FFI_ExecutionStage_INSTANTIATE, &type_, nullptr};
    require(call.frame()->api->XLA_FFI_State_Get(&args) == nullptr, "XLA has lost the kernel's state");
    return *static_cast<const State*>(args.state);
  }

 private:
  static XLA_FFI_Error* register_type(const XLA_FFI_Api* api) {
    // Each instruction set has a library of its own, and each needs a name of its own.
    static const std::string name = "jaxrt." + std::to_string(reinterpret_cast<uintptr_t>(&type_));
    static const XLA_FFI_TypeInfo info{XLA_FFI_TypeInfo_STRUCT_SIZE, nullptr,
                                       [](void* state) { delete static_cast<State*>(state); }};
    XLA_FFI_Type_Register_Args args{XLA_FFI_Type_Register_Args_STRUCT_SIZE, nullptr,
                                    {name.data(), name.size()}, &type_, &info};
    return api->XLA_FFI_Type_Register(&args);
  }

  static void create(const Call& call) {
    auto state = std::make_unique<State>(call);
    XLA_FFI_State_Set_Args args{XLA_FFI_State_Set_Args_STRUCT_SIZE, nullptr, call.frame()->ctx,
                                XLA_FFI_ExecutionStage_INSTANTIATE, &type_, state.get()};
    require(call.frame()->api->XLA_FFI_State_Set(&args) == nullptr, "XLA refused the kernel's state");
    state.release();
  }

  static inline XLA_FFI_TypeId type_{};
};

}  // namespace jaxrt

// The second symbol tells the loader to register the kernel for XLA's instantiate stage too.
#define JAXRT_STATEFUL_KERNEL(name, State)                                            \
  static void name##_kernel(const jaxrt::Call& call, const State& state);             \
  JAXRT_EXPORT XLA_FFI_Error* jaxrt_##name(XLA_FFI_CallFrame* frame) {                \
    return jaxrt::Stateful<State>::handle(frame, #name, [](const jaxrt::Call& call) { \
      name##_kernel(call, jaxrt::Stateful<State>::get(call));                         \
    });                                                                               \
  }                                                                                   \
  JAXRT_EXPORT void jaxrt_##name##_is_stateful() {}                                   \
  static void name##_kernel(const jaxrt::Call& call, const State& state)
