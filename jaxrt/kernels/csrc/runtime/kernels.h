// The kernels of each instruction set, by name.
#pragma once

#include <string_view>

#include "runtime/abi.h"

namespace jaxrt {

// `name` is "family.kernel". Null if there is none such, or if the processor cannot run it.
const jaxrt_kernel* find_kernel(std::string_view instructions, std::string_view name);

// The fastest set that the processor has, unless the environment's JAXRT_KERNELS names another that it has.
const char* chosen_instructions();

}  // namespace jaxrt
