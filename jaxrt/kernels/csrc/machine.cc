// Runs a whole list of small operations in one call, where XLA would pay for each.
//
// Under `jax.vmap` the buffers gain leading axes, and each lane runs the program on its own share. An
// input that has just one share serves all lanes.
#include "machine/program.h"

using namespace jaxrt;
using machine::Program, machine::Whole, machine::Word;

namespace {

Buffer nth(const Call& call, int64_t i) {
  return i < call.inputs() ? call.input(i) : call.output(i - call.inputs());
}

void run_lanes(const Call& call, const Program& program) {
  const int64_t inputs = program.inputs, count = inputs + program.outputs;
  require(call.inputs() == inputs && call.outputs() == program.outputs, "the number of buffers is wrong");
  require(count > inputs && program.buffers[inputs].size > 0, "the first output is missing or empty");
  const int64_t lanes = call.output(0).size() / program.buffers[inputs].size;
  for (int64_t i = 0; i < count; ++i) {
    const Buffer buffer = nth(call, i);
    require(buffer.holds<Word>() || buffer.holds<Whole>() || buffer.holds<std::make_unsigned_t<Whole>>(),
            "a buffer does not hold the machine's words");
    const int64_t size = program.buffers[i].size;
    require(buffer.size() == times(size, lanes) || (i < inputs && buffer.size() == size),
            "a buffer has the wrong size");
  }

  const int64_t table = round_up(program.buffers.size() * sizeof(Word*), 64);
  call.parallel(lanes, table + program.arena * sizeof(Word), [&](int64_t lane, Worker& worker) {
    Word** bases = reinterpret_cast<Word**>(worker.memory);
    for (int64_t i = 0; i < count; ++i) {
      const Buffer buffer = nth(call, i);
      const int64_t size = program.buffers[i].size;
      bases[i] = static_cast<Word*>(buffer.bytes()) + (lane && buffer.size() != size ? lane * size : 0);
    }
    bases[count] = reinterpret_cast<Word*>(const_cast<Whole*>(program.constants.data()));
    bases[count + 1] = reinterpret_cast<Word*>(worker.memory + table);
    machine::run(program.steps.data(), program.steps.data() + program.steps.size(), bases);
  });
}

}  // namespace

#if defined(JAXRT_MACHINE64)
JAXRT_PREPARED_KERNEL(machine64, Program) { run_lanes(call, state); }
#else
JAXRT_PREPARED_KERNEL(machine, Program) { run_lanes(call, state); }
#endif
