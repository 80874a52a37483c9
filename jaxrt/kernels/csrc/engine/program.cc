#include "engine/program.h"

#include "engine/fence.h"
#include "runtime/kernels.h"

namespace jaxrt {
namespace {

constexpr int64_t kMostBuffers = 1 << 14, kMostRank = 64;

void copy(const jaxrt_call& raw) {
  const Call call(raw);
  const Buffer from = call.input(0), to = call.output(0);
  const int64_t bytes = from.size() * item_bytes(from.dtype());
  require(bytes == to.size() * item_bytes(to.dtype()), "a copy has the wrong size");
  call.once([&] { std::memmove(to.bytes(), from.bytes(), bytes); });
}

constexpr jaxrt_kernel kCopy = {copy, nullptr, nullptr};

}  // namespace

Prepared::Prepared(const jaxrt_kernel* kernel, Vector<jaxrt_attribute> attributes)
    : kernel_(kernel), attributes_(std::move(attributes)), state_(nullptr, nullptr) {
  require(kernel != nullptr, "it needs a kernel that this jaxrt lacks");
  const int64_t count = attributes_.size();
  if (kernel->prepare) {
    state_ = {kernel->prepare({nullptr, 0, 0, attributes_.data(), count, nullptr, nullptr}), kernel->release};
  }
}

Rehearsal::Rehearsal(int count) : jaxrt_host{count, nullptr, nullptr} {
  shared = [](jaxrt_host* host, int64_t bytes) -> void* {
    int64_t& most = static_cast<Rehearsal*>(host)->shared_bytes;
    most = std::max(most, bytes);
    return nullptr;
  };
  parallel = [](jaxrt_host* host, int64_t, int64_t bytes, jaxrt_task, const void*) {
    int64_t& most = static_cast<Rehearsal*>(host)->own_bytes;
    most = std::max(most, bytes);
  };
}

Program::Program(Reader reader, std::string_view instructions) {
  for (int64_t left = reader.count(); left > 0; --left) {
    spaces_.push_back({reader.size(), reader.between(0, 1) == 1});
  }
  for (int64_t left = reader.count(); left > 0; --left) {
    steps_.push_back(read_step(reader, instructions));
    most_buffers_ = std::max<int64_t>(most_buffers_, steps_.back().places.size());
  }
  require(reader.is_done(), "a program goes on after its end");
}

Program::Place Program::read_place(Reader& reader) const {
  Place place{reader.between(0, static_cast<int64_t>(spaces_.size()) - 1), reader.size(), 0, reader.dtype(),
              reader.shape()};
  place.bytes = item_bytes(place.dtype);
  require(place.shape.size <= kMostRank && place.offset % std::min<int64_t>(place.bytes, 8) == 0,
          "a buffer is not aligned, or has too many axes");
  for (int64_t dim : place.shape) place.bytes *= dim;
  require(place.offset + place.bytes <= spaces_[place.space].bytes, "a buffer lies outside its space");
  return place;
}

Program::Step Program::read_step(Reader& reader, std::string_view instructions) const {
  const std::string_view name = reader.text();
  const int64_t inputs = reader.between(0, kMostBuffers), outputs = reader.between(0, kMostBuffers);
  Vector<Place> places;
  for (int64_t i = 0; i < inputs + outputs; ++i) {
    const Place place = read_place(reader);
    if (i >= inputs) {
      require(spaces_[place.space].writable, "a kernel writes to a weight or an input");
      for (const Place& other : places) {
        const bool apart = other.space != place.space || !other.bytes || !place.bytes ||
                           other.offset + other.bytes <= place.offset ||
                           place.offset + place.bytes <= other.offset;
        const bool same =
            other.offset == place.offset && other.bytes == place.bytes && other.dtype == place.dtype;
        require(apart || same, "a result overlaps another buffer");
      }
    }
    places.push_back(place);
  }
  Vector<jaxrt_attribute> attributes;
  for (int64_t left = reader.between(0, 64); left > 0; --left) {
    const std::string_view key = reader.text();
    const jaxrt_dtype dtype = reader.dtype();
    const int64_t size = reader.size();
    const void* data = reader.bytes(size * item_bytes(dtype));
    attributes.push_back({key.data(), static_cast<int64_t>(key.size()), dtype, data, size});
  }
  const jaxrt_kernel* kernel = name == "copy" ? &kCopy : find_kernel(instructions, name);
  return {Prepared(kernel, std::move(attributes)), std::move(places), inputs};
}

void Program::run(char* const* spaces, jaxrt_buffer* room, jaxrt_host* host) const {
  const auto each_writable_space = [&](auto mark) {
    for (size_t i = 0; kHasFences && spaces && i < spaces_.size(); ++i) {
      if (spaces_[i].writable) mark(spaces[i], spaces_[i].bytes);
    }
  };
  for (const Step& step : steps_) {
    each_writable_space(fence);
    jaxrt_buffer* buffer = room;
    for (const Place& place : step.places) {
      char* data = spaces ? spaces[place.space] + place.offset : nullptr;
      if (kHasFences && spaces && spaces_[place.space].writable) unfence(data, place.bytes);
      *buffer++ = {data, place.dtype, static_cast<int>(place.shape.size), place.shape.data};
    }
    step.call.run(room, step.inputs, buffer - room - step.inputs, host);
  }
  each_writable_space(unfence);
}

}  // namespace jaxrt
