#include "engine/variant.h"

#include "engine/bundle.h"

namespace jaxrt {
namespace {

constexpr int64_t kMostPulses = 1 << 16;         // In one step.
constexpr int64_t kMostFrames = int64_t{1} << 61;  // In a stream.

void require_inside(int64_t offset, int64_t bytes, int64_t whole) {
  require(0 <= offset && offset <= whole && bytes <= whole - offset, "a buffer lies outside its space");
}

}  // namespace

Port::Port(Reader& reader)
    : dtype(reader.dtype()), shape(reader.shape()), axis(reader.between(-1, shape.size - 1)),
      delay(reader.between(0, INT32_MAX)), inner(item_bytes(dtype)) {
  require(shape.size <= 8, "an input or an output has too many axes");
  for (int64_t i = 0; i < shape.size; ++i) (i < axis ? outer : i == axis ? rate : inner) *= shape[i];
  require(rate > 0 && rate <= INT32_MAX, "a time axis has no frames");
}

Cuts::Cuts(Reader& reader, const Vector<Routine>& routines) {
  const int64_t rows = reader.count();
  require(rows > 0, "a table of steps is empty");
  for (int64_t left = 0; left < rows; ++left) {
    for (Vector<Stage>* table : {&roomy_, &tight_}) {
      const int64_t index = reader.between(-1, static_cast<int64_t>(routines.size()) - 1);
      const Routine* routine = index < 0 ? nullptr : &routines[index];
      const int64_t used = reader.between(0, routine ? std::min(left, routine->pulses) : 0);
      require(left == 0 || used > 0, "a step does not advance");
      table->push_back({routine, used});
    }
  }
}

Variant::Variant(Reader& reader, const jaxrt_bundle& bundle)
    : identity(reader.word()), sizes(reader.numbers()) {
  for (size_t i = 0; i < bundle.input_names.size(); ++i) inputs.emplace_back(reader);
  for (size_t i = 0; i < bundle.output_names.size(); ++i) outputs.emplace_back(reader);
  state_bytes = reader.size();
  for (int64_t left = reader.count(); left > 0; --left) {
    const Piece piece = initial.emplace_back(Piece{reader.size(), reader.size(), reader.size()});
    require_inside(piece.offset, piece.bytes, state_bytes);
    require_inside(piece.source, piece.bytes, bundle.weight_bytes);
  }
  int64_t saved = 0;
  for (int64_t left = reader.count(); left > 0; --left) {
    const Piece leaf = leaves.emplace_back(Piece{reader.size(), reader.size(), 0});
    require_inside(leaf.offset, leaf.bytes, state_bytes);
    require((saved += leaf.bytes) <= state_bytes, "leaves overlap");
  }
  model_leaves = reader.between(0, leaves.size());
  for (int64_t left = reader.count(); left > 0; --left) routines.push_back(read_routine(reader, bundle));
  require(!routines.empty(), "it has no program");
  if (bundle.pulse > 0) read_stream(reader, bundle.pulse);
  for (const Vector<Port>* ports : {&inputs, &outputs}) {
    for (const Port& port : *ports) require(bundle.pulse > 0 || !port.is_timed(), "a turn has a time axis");
  }
}

Routine Variant::read_routine(Reader& reader, const jaxrt_bundle& bundle) const {
  Routine routine{Program(Reader(reader.numbers()), bundle.instructions),
                  reader.between(0, kMostPulses),
                  reader.numbers(),
                  reader.numbers(),
                  reader.numbers(),
                  reader.size(),
                  reader.size(),
                  reader.between(-1, kMostSize)};
  const Vector<Program::Space>& spaces = routine.program.spaces();
  require(spaces.size() == Routine::kSpaces && !spaces[Routine::kWeights].writable &&
              spaces[Routine::kWeights].bytes <= bundle.weight_bytes &&
              spaces[Routine::kState].bytes <= state_bytes,
          "a program has the wrong spaces");
  const int64_t work = spaces[Routine::kWork].bytes;
  require_inside(routine.extra, 4 * routine.extra_count, work);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int64_t frames = inputs[i].is_timed() ? times(routine.pulses, inputs[i].rate) : 1;
    if (routine.inputs[i] != -1) require_inside(routine.inputs[i], times(inputs[i].bytes(1), frames), work);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const int64_t frames = routine.output_frames[i];
    require(outputs[i].is_timed() ? frames <= routine.pulses * outputs[i].rate : frames == 1,
            "an output has the wrong number of frames");
    const int64_t bytes = times(outputs[i].bytes(1), frames);
    if (routine.outputs[i] != -1) require_inside(routine.outputs[i], bytes, work);
  }
  return routine;
}

void Variant::read_stream(Reader& reader, int64_t pulse) {
  limit = reader.between(0, kMostFrames), limit_reason = reader.text();
  lap = reader.between(0, INT32_MAX), regular = reader.size();
  for (const Port& port : inputs) {
    require(!port.is_timed() || port.rate % pulse == 0, "an input has the wrong rate");
  }
  for (const Vector<Port>* ports : {&inputs, &outputs}) {
    for (const Port& port : *ports) {
      require(limit / pulse <= kMostFrames / port.rate, "its limit is too high");
    }
  }
  const int64_t index = reader.between(-1, static_cast<int64_t>(routines.size()) - 1);
  hold = index < 0 ? nullptr : &routines[index];
  for (const Port& port : inputs) {
    require(port.is_timed() || hold, "an input without a time axis has no step");
  }
  for (int64_t left = reader.count(); left > 0; --left) faults.push_back(reader.text());
  for (const Routine& routine : routines) {
    if (routine.faults >= 0) {
      require_inside(routine.faults, faults.size(), routine.program.spaces()[Routine::kWork].bytes);
    }
  }
  const int64_t rows = reader.count();
  require(rows == std::min(regular + 2 * pulse, limit + 1), "its table of endings has the wrong length");
  for (int64_t row = 0; row < rows; ++row) {
    const Ending ending = endings.emplace_back(Ending{reader.text(), reader.numbers(), reader.numbers()});
    require(!ending.refusal.empty() || ending.outputs.size == static_cast<int64_t>(outputs.size()),
            "an ending has the wrong number of outputs");
  }
  for (Cuts& table : cuts) table = Cuts(reader, routines);
}

}  // namespace jaxrt
