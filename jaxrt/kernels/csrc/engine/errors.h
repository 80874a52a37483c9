// How the C interface reports a failure: a status, and a text for this thread. Neither allocates.
#pragma once

#include <exception>
#include <new>

#include "runtime/abi.h"

namespace jaxrt {

__attribute__((format(printf, 2, 3), cold)) jaxrt_status fail(jaxrt_status status, const char* format, ...);

// Runs what may throw. `what` names the file or the state that a failed check is about.
template <class Work> jaxrt_status guarded(const char* what, const Work& work) noexcept {
  try {
    return work();
  } catch (const jaxrt_refusal& refusal) {
    return fail(JAXRT_BAD_FILE, "%s is damaged: %s. Copy it again, or write it anew.", what, refusal.problem);
  } catch (const std::exception& error) {
    return fail(JAXRT_NO_MEMORY, "the system gave too little memory, or too few threads, for %s (%s).", what,
                error.what());
  }
}

}  // namespace jaxrt
