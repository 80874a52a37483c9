// Checks the caller's tensors against a bundle's ports. Nothing here allocates or throws.
#pragma once

#include "engine/session.h"

namespace jaxrt {

// Finds the variant that the inputs fit, and for a stream the `length` that they add.
jaxrt_status match(const jaxrt_session& session, const jaxrt_tensor* inputs, const Variant*& variant,
                   int64_t& length);

// Whether output `index` has room for so many frames.
jaxrt_status check_room(const jaxrt_session& session, const Port& port, size_t index,
                        const jaxrt_tensor& output, int64_t frames);

// Fills in all of an output but its data.
void label(const Port& port, jaxrt_tensor& output, int64_t frames);

}  // namespace jaxrt
