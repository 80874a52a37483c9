// Shows AddressSanitizer where buffers end inside one allocation. In any other build it does nothing.
#pragma once

#include <cstdint>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

namespace jaxrt {

#if defined(__SANITIZE_ADDRESS__)
inline constexpr bool kHasFences = true;
inline void fence(const void* data, int64_t bytes) { __asan_poison_memory_region(data, bytes); }
inline void unfence(const void* data, int64_t bytes) { __asan_unpoison_memory_region(data, bytes); }
#else
inline constexpr bool kHasFences = false;
inline void fence(const void*, int64_t) {}
inline void unfence(const void*, int64_t) {}
#endif

}  // namespace jaxrt
