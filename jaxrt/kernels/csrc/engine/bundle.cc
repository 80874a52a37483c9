// Opens bundles, and answers questions about them.
#include "engine/bundle.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cinttypes>

#include "engine/errors.h"
#include "engine/mode.h"
#include "runtime/kernels.h"

using namespace jaxrt;

namespace {

constexpr int64_t kVersion = 1;

struct Header {
  char magic[8];
  int64_t version, file_bytes, index_words, weights_offset;
  uint64_t index_checksum;
};

jaxrt_status read(jaxrt_bundle& bundle, const char* data, size_t bytes, const char* name) {
  Header header{};
  if (bytes > 0) std::memcpy(&header, data, std::min(bytes, sizeof header));
  if (std::memcmp(header.magic, "JAXRTBDL", std::min<size_t>(bytes, 8)) != 0) {
    return fail(JAXRT_BAD_FILE, "%s is not a bundle. Write one with plan.bundle(path).", name);
  }
  if (bytes >= sizeof header && header.version > kVersion) {
    return fail(JAXRT_BAD_FILE,
                "%s has format version %" PRId64 ", and this jaxrt reads up to %" PRId64 ". Upgrade jaxrt.",
                name, header.version, kVersion);
  }
  const int64_t size = std::min<uint64_t>(bytes, kMostSize);
  require(bytes >= sizeof header && size >= header.file_bytes, "it is cut short");
  require(size == header.file_bytes, "it goes on after its end");
  require(header.version == kVersion && 0 <= header.index_words && header.index_words <= size / 8 &&
              8 * header.index_words + int64_t{sizeof header} <= header.weights_offset &&
              header.weights_offset <= size && header.weights_offset % 64 == 0 && size % 8 == 0,
          "its header is wrong");
  bundle.index.resize(header.index_words + 1);
  std::memcpy(bundle.index.data(), data + sizeof header, 8 * header.index_words);
  require(checksum(bundle.index.data(), header.index_words) == header.index_checksum,
          "its index has changed");
  bundle.weights = data + header.weights_offset, bundle.weight_bytes = size - header.weights_offset;
  bundle.instructions = chosen_instructions();

  Reader reader({bundle.index.data(), header.index_words});
  bundle.notes = reader.text(), bundle.signature = reader.text();
  bundle.weights_checksum = reader.word(), bundle.weights_identity = reader.word();
  bundle.model_identity = reader.word(), bundle.unsized_identity = reader.word();
  bundle.pulse = reader.between(0, INT32_MAX);
  for (auto* names : {&bundle.input_names, &bundle.output_names}) {
    for (int64_t left = reader.between(0, 1 << 16); left > 0; --left) names->push_back(reader.text());
  }
  for (int64_t left = reader.between(1, 1 << 16); left > 0; --left) {
    const Variant& variant = bundle.variants.emplace_back(reader, bundle);
    for (const Routine& routine : variant.routines) {
      bundle.most_buffers = std::max(bundle.most_buffers, routine.program.most_buffers());
    }
    for (size_t i = 0; i < variant.inputs.size(); ++i) {
      require(variant.inputs[i].axis == bundle.variants[0].inputs[i].axis,
              "its variants differ in their time axes");
    }
  }
  require(reader.is_done(), "its index goes on after its end");
  bundle.rehearse(1);
  return JAXRT_OK;
}

template <class Fill> jaxrt_status open_with(jaxrt_bundle** result, const char* name, const Fill& fill) {
  return guarded(name, [&] {
    const FloatMode mode;
    auto bundle = std::make_unique<jaxrt_bundle>();
    const jaxrt_status status = fill(*bundle);
    if (status == JAXRT_OK) *result = bundle.release();
    return status;
  });
}

jaxrt_status describe(const jaxrt_bundle* bundle, bool is_input, int variant, int index, jaxrt_port* result) {
  if (!bundle || !result) return fail(JAXRT_BAD_INPUT, "the bundle or the port is a null pointer.");
  const auto& names = is_input ? bundle->input_names : bundle->output_names;
  if (static_cast<size_t>(variant) >= bundle->variants.size() || static_cast<size_t>(index) >= names.size()) {
    return fail(JAXRT_BAD_INPUT, "the bundle has no %s %d in a variant %d.", is_input ? "input" : "output",
                index, variant);
  }
  const Port& port = (is_input ? bundle->variants[variant].inputs : bundle->variants[variant].outputs)[index];
  *result = {names[index].data(), port.dtype, int(port.shape.size), {}, int(port.axis), port.delay};
  std::copy(port.shape.begin(), port.shape.end(), result->shape);
  return JAXRT_OK;
}

}  // namespace

jaxrt_bundle::~jaxrt_bundle() {
  if (mapping) munmap(mapping, mapped_bytes);
}

Rehearsal jaxrt_bundle::rehearse(int threads) const {
  // Kernels choose their methods by costs in floats, and must choose in a run as they did here.
  const FloatMode mode;
  Rehearsal host(threads);
  Vector<jaxrt_buffer> room(most_buffers);
  for (const Variant& variant : variants) {
    for (const Routine& routine : variant.routines) routine.program.run(nullptr, room.data(), &host);
  }
  return host;
}

jaxrt_status jaxrt_open(const char* path, jaxrt_bundle** result) {
  if (result) *result = nullptr;
  if (!path || !result) return fail(JAXRT_BAD_INPUT, "the path or the bundle is a null pointer.");
  return open_with(result, path, [&](jaxrt_bundle& bundle) {
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat facts {};
    int error = file < 0 || fstat(file, &facts) != 0 ? errno : S_ISDIR(facts.st_mode) ? EISDIR : 0;
    if (!error && static_cast<uint64_t>(facts.st_size) > SIZE_MAX / 2) error = EFBIG;
    if (!error && facts.st_size > 0) {
      void* mapping = mmap(nullptr, facts.st_size, PROT_READ, MAP_PRIVATE, file, 0);
      if (mapping == MAP_FAILED) error = errno;
      else bundle.mapping = mapping, bundle.mapped_bytes = facts.st_size;
    }
    if (file >= 0) close(file);
    if (error) return fail(JAXRT_BAD_FILE, "cannot read %s: %s.", path, std::strerror(error));
    return read(bundle, static_cast<const char*>(bundle.mapping), bundle.mapped_bytes, path);
  });
}

jaxrt_status jaxrt_open_memory(const void* data, size_t bytes, jaxrt_bundle** result) {
  if (result) *result = nullptr;
  if (!data || !result) return fail(JAXRT_BAD_INPUT, "the data or the bundle is a null pointer.");
  return open_with(result, "the data", [&](jaxrt_bundle& bundle) {
    if (reinterpret_cast<uintptr_t>(data) % 8) {
      return fail(JAXRT_BAD_INPUT, "the data must be aligned to 8 bytes.");
    }
    return read(bundle, static_cast<const char*>(data), bytes, "the data");
  });
}

jaxrt_status jaxrt_verify(const jaxrt_bundle* bundle) {
  if (!bundle) return fail(JAXRT_BAD_INPUT, "the bundle is a null pointer.");
  if (checksum(bundle->weights, bundle->weight_bytes / 8) == bundle->weights_checksum) return JAXRT_OK;
  return fail(JAXRT_BAD_FILE,
              "the bundle is damaged: its weights have changed. Copy it again, or write it anew.");
}

void jaxrt_close(jaxrt_bundle* bundle) {
  if (bundle && --bundle->holders == 0) delete bundle;
}

const char* jaxrt_instructions(const jaxrt_bundle* bundle) { return bundle ? bundle->instructions : ""; }
const char* jaxrt_notes(const jaxrt_bundle* bundle) { return bundle ? bundle->notes.data() : ""; }
int64_t jaxrt_pulse(const jaxrt_bundle* bundle) { return bundle ? bundle->pulse : 0; }
int jaxrt_input_count(const jaxrt_bundle* bundle) { return bundle ? bundle->input_names.size() : 0; }
int jaxrt_output_count(const jaxrt_bundle* bundle) { return bundle ? bundle->output_names.size() : 0; }
int jaxrt_variant_count(const jaxrt_bundle* bundle) { return bundle ? bundle->variants.size() : 0; }

jaxrt_status jaxrt_input(const jaxrt_bundle* bundle, int variant, int index, jaxrt_port* port) {
  return describe(bundle, true, variant, index, port);
}

jaxrt_status jaxrt_output(const jaxrt_bundle* bundle, int variant, int index, jaxrt_port* port) {
  return describe(bundle, false, variant, index, port);
}

size_t jaxrt_output_bytes(const jaxrt_bundle* bundle, int index, int64_t length) {
  if (index < 0 || index >= jaxrt_output_count(bundle) || length < 0 || length > kMostSize) return 0;
  size_t most = 0;
  for (const Variant& variant : bundle->variants) {
    const Port& port = variant.outputs[index];
    int64_t frames = 1;
    if (port.is_timed()) {
      if (__builtin_mul_overflow(ceil_div(length, bundle->pulse), port.rate, &frames)) return 0;
      // Past the table, each further pulse adds to an ending just what it gives out.
      for (size_t row = 0; row < variant.endings.size(); ++row) {
        if (!variant.endings[row].refusal.empty()) continue;
        const int64_t given = int64_t(row) / bundle->pulse * port.rate - port.delay;
        frames =
            std::max(frames, std::clamp<int64_t>(variant.endings[row].outputs[index], 0, kMostSize) - given);
      }
    }
    size_t bytes;
    if (__builtin_mul_overflow(frames, port.bytes(1), &bytes)) return 0;
    most = std::max(most, bytes);
  }
  return most;
}
