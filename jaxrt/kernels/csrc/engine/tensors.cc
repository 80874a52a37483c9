#include "engine/tensors.h"

#include <cinttypes>
#include <cstdio>

#include "engine/errors.h"

namespace jaxrt {
namespace {

constexpr const char* kDtypes[] = {"no dtype", "float32", "float64", "float16", "bfloat16", "bool",
                                   "int8",     "int16",   "int32",   "int64",   "uint8",    "uint16",
                                   "uint32",   "uint64",  "complex64", "complex128"};

// A C caller may have put any number in an enum.
int dtype_of(const jaxrt_tensor& tensor) {
  int number;
  static_assert(sizeof number == sizeof tensor.dtype);
  std::memcpy(&number, &tensor.dtype, sizeof number);
  return JAXRT_F32 <= number && number <= JAXRT_C128 ? number : 0;
}

bool is_as_before(const jaxrt_session& session, const Port& port, const jaxrt_tensor& input) {
  return session.bundle->pulse && !port.is_timed() && !input.data;
}

// The length that the inputs add, or -1 if they do not fit this variant.
int64_t length_in(const jaxrt_session& session, const Variant& variant, const jaxrt_tensor* inputs) {
  int64_t length = -1;
  for (size_t i = 0; i < variant.inputs.size(); ++i) {
    const Port &port = variant.inputs[i], &kept = session.now.variant->inputs[i];
    const bool is_kept = is_as_before(session, port, inputs[i]);
    const int64_t* shape = is_kept ? kept.shape.data : inputs[i].shape;
    if ((is_kept ? kept.dtype : dtype_of(inputs[i])) != port.dtype) return -1;
    if ((is_kept ? kept.shape.size : inputs[i].rank) != port.shape.size) return -1;
    for (int64_t axis = 0; axis < port.shape.size; ++axis) {
      if (axis != port.axis && shape[axis] != port.shape.data[axis]) return -1;
    }
    if (!port.is_timed()) continue;
    const int64_t frames = shape[port.axis], each = port.rate / session.bundle->pulse;
    if (frames < 0 || frames > kMostSize || frames % each || (length >= 0 && frames / each != length)) {
      return -1;
    }
    length = frames / each;
  }
  return std::max<int64_t>(length, 0);
}

jaxrt_status misfit(const jaxrt_session& session, const jaxrt_tensor* inputs, const char* problem) {
  char given[400] = "";
  size_t at = 0;
  const auto add = [&](const char* format, auto... values) {
    at = std::min(at + std::snprintf(given + at, sizeof given - at, format, values...), sizeof given - 1);
  };
  for (size_t i = 0; i < session.bundle->input_names.size(); ++i) {
    const bool is_kept = is_as_before(session, session.now.variant->inputs[i], inputs[i]);
    add("%s%s", i ? ", " : "", is_kept ? "as before" : kDtypes[dtype_of(inputs[i])]);
    for (int axis = 0; !is_kept && axis < std::min(inputs[i].rank, 8); ++axis) {
      add("%s%" PRId64 "%s", axis ? "," : "[", inputs[i].shape[axis], axis + 1 == inputs[i].rank ? "]" : "");
    }
  }
  return fail(JAXRT_BAD_INPUT, "the inputs are (%s), and %s. The bundle takes %s.", given, problem,
              session.bundle->signature.data());
}

}  // namespace

jaxrt_status match(const jaxrt_session& session, const jaxrt_tensor* inputs, const Variant*& variant,
                   int64_t& length) {
  const jaxrt_bundle& bundle = *session.bundle;
  variant = session.now.variant;
  for (size_t i = 0; i < variant->inputs.size(); ++i) {
    if (is_as_before(session, variant->inputs[i], inputs[i]) && !session.now.is_given) {
      return fail(JAXRT_BAD_INPUT,
                  "%s is null, which means as before, but this stream has not been given it yet.",
                  bundle.input_names[i].data());
    }
  }
  length = length_in(session, *variant, inputs);
  for (size_t v = 0; length < 0 && v < bundle.variants.size(); ++v) {
    length = length_in(session, *(variant = &bundle.variants[v]), inputs);
  }
  if (length < 0) return misfit(session, inputs, "do not fit");
  if (variant != session.now.variant && session.frames()) {
    return misfit(session, inputs, "this stream began with other sizes. Only time may vary within a stream");
  }
  for (size_t i = 0; i < variant->inputs.size(); ++i) {
    const Port& port = variant->inputs[i];
    if (is_as_before(session, port, inputs[i])) continue;
    size_t bytes;
    const bool is_huge =
        __builtin_mul_overflow(port.bytes(1), port.is_timed() ? inputs[i].shape[port.axis] : 1, &bytes);
    if (is_huge || inputs[i].bytes < bytes || (bytes && !inputs[i].data)) {
      return fail(JAXRT_BAD_INPUT, "%s has %s, and its shape needs more.", bundle.input_names[i].data(),
                  inputs[i].data ? "too few bytes" : "no data");
    }
  }
  return JAXRT_OK;
}

jaxrt_status check_room(const jaxrt_session& session, const Port& port, size_t index,
                        const jaxrt_tensor& output, int64_t frames) {
  size_t bytes;
  if (__builtin_mul_overflow(port.bytes(1), frames, &bytes)) bytes = SIZE_MAX;
  const char* name = session.bundle->output_names[index].data();
  if (bytes && !output.data) return fail(JAXRT_BAD_INPUT, "the data of %s is a null pointer.", name);
  if (bytes < SIZE_MAX && bytes <= output.bytes) return JAXRT_OK;
  return fail(JAXRT_NO_ROOM,
              "%s needs %zu bytes, and has room for %zu. jaxrt_output_bytes says what is enough.", name,
              bytes, output.bytes);
}

void label(const Port& port, jaxrt_tensor& output, int64_t frames) {
  output.dtype = port.dtype, output.rank = port.shape.size;
  std::copy(port.shape.begin(), port.shape.end(), output.shape);
  if (port.is_timed()) output.shape[port.axis] = frames;
}

}  // namespace jaxrt
