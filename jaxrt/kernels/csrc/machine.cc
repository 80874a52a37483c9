// Runs a whole list of small operations in one call, where XLA would pay for each.
//
// Under `jax.vmap` the buffers gain leading axes, and each lane runs the program on its own share. An
// input that has just one share serves all lanes.
#include <type_traits>

#include "machine/program.h"
#include "stateful.h"

using namespace jaxrt;
using machine::Program, machine::Whole, machine::Word;

namespace {

// A buffer of the call: the share of lane `i` starts at `data + i * stride`.
struct Shares {
  Word* data;
  int64_t stride;
};

Shares shares(const Buffer& buffer, int64_t size, int64_t lanes, bool is_input) {
  require(buffer.holds<Word>() || buffer.holds<Whole>() || buffer.holds<std::make_unsigned_t<Whole>>(),
          "a buffer does not hold the machine's words");
  const bool common = is_input && buffer.size() == size;
  require(common || buffer.size() == size * lanes, "a buffer has the wrong size");
  return {static_cast<Word*>(buffer.bytes()), common ? 0 : size};
}

void run_lane(const Program& program, const Shares* buffers, int64_t lane) {
  static thread_local Scratch arena, addresses;
  Word** bases = addresses.get<Word*>(program.buffers.size());
  const int64_t count = program.inputs + program.outputs;
  for (int64_t i = 0; i < count; ++i) bases[i] = buffers[i].data + lane * buffers[i].stride;
  bases[count] = reinterpret_cast<Word*>(const_cast<Whole*>(program.constants.data()));
  bases[count + 1] = arena.get<Word>(program.arena);
  machine::run(program.steps.data(), program.steps.data() + program.steps.size(), bases);
}

}  // namespace

JAXRT_STATEFUL_KERNEL(run, Program) {
  const int64_t inputs = state.inputs, outputs = state.outputs;
  require(call.inputs() == inputs && call.outputs() == outputs, "the number of buffers is wrong");
  require(outputs > 0 && state.buffers[inputs].size > 0, "the first output is missing or empty");
  const int64_t lanes = call.output(0).size() / state.buffers[inputs].size;

  static thread_local Scratch memory;
  Shares* buffers = memory.get<Shares>(inputs + outputs);
  for (int64_t i = 0; i < inputs + outputs; ++i) {
    const Buffer buffer = i < inputs ? call.input(i) : call.output(i - inputs);
    buffers[i] = shares(buffer, state.buffers[i].size, lanes, i < inputs);
  }
  call.parallel(lanes, [&](int64_t lane) { run_lane(state, buffers, lane); });
}
