// A list of instructions, decoded and checked once. One that passes stays inside its buffers.
//
// Buffers are numbered: the inputs, the outputs, the constants, the arena, and then one window for each
// `seek`, in order. jaxrt/kernels/machine/assemble.py writes what this file reads.
#pragma once

#include "call.h"
#include "machine/opcodes.h"

namespace jaxrt::machine {

class Program {
 public:
  explicit Program(const Call& call) {
    for (int32_t size : call.array<int32_t>("inputs")) declare(size, false);
    inputs = buffers.size();
    for (int32_t size : call.array<int32_t>("outputs")) declare(size, true);
    outputs = buffers.size() - inputs;
    const Span<Whole> words = call.array<Whole>("constants");
    constants.assign(words.begin(), words.end());
    declare(words.size, false);
    declare(arena = call.scalar("arena"), true);

    const Vector<const Opcode*> opcodes = look_up(call.text("opcodes"));
    Reader code{call.array<int32_t>("code")};
    Vector<Body> open;
    while (code.position < code.words.size) {
      const uint32_t number = code.next();
      require(number < opcodes.size(), "an opcode is out of range");
      steps.push_back(decode(*opcodes[number], code));
      const size_t end = steps.size() + steps.back().body;
      require(open.empty() || end <= open.back().end, "a body outlasts the one around it");
      open.push_back({end, buffers.size()});
      require(open.size() <= kDeepestBody, "bodies nest too deeply");
      for (; !open.empty() && open.back().end == steps.size(); open.pop_back()) {
        // A body may be skipped, so the windows that it opens end with it.
        for (size_t i = open.back().first_window; i < buffers.size(); ++i) buffers[i].size = 0;
      }
    }
    require(open.empty(), "a body outlasts the program");
  }

  struct Extent {
    int64_t size;
    bool writable;
  };

  int64_t inputs, outputs, arena;
  Vector<Extent> buffers;
  Vector<Whole> constants;
  Vector<Step> steps;

 private:
  static constexpr size_t kDeepestBody = 256;

  struct Body {
    size_t end, first_window;
  };

  struct Reader {
    Span<int32_t> words;
    int64_t position = 0;

    int32_t next() { return words[position++]; }
  };

  void declare(int64_t size, bool writable) {
    require(0 <= size && size <= INT32_MAX, "a buffer's size is out of range");
    buffers.push_back({size, writable});
  }

  static Vector<const Opcode*> look_up(std::string_view names) {
    Vector<const Opcode*> opcodes;
    while (!names.empty()) {
      const std::string_view name = names.substr(0, names.find(' '));
      const auto named = [&](const Opcode& opcode) { return opcode.name == name; };
      opcodes.push_back(std::find_if(std::begin(kOpcodes), std::end(kOpcodes), named));
      require(opcodes.back() != std::end(kOpcodes), "an opcode is unknown: reinstall jaxrt to rebuild it");
      names.remove_prefix(std::min(names.size(), name.size() + 1));
    }
    return opcodes;
  }

  Step decode(const Opcode& opcode, Reader& code) {
    Step step{opcode.kernel, code.next(), {}, {}};
    const bool only_tests = opcode.name == "when" || opcode.name == "while";
    const bool has_body = opcode.name == "repeat" || only_tests;
    require(step.body == 0 || (step.body > 0 && has_body), "only a loop or a branch has a body");
    const bool padded = code.next();
    for (int32_t& size : step.sizes) {
      size = code.next();
      require(0 < size && size <= INT32_MAX - kFloats, "an axis has a size out of range");
    }
    // Whole vectors are quicker than partial ones, above all for the instruction that reads them next.
    if (padded) step.sizes[kColumns] = round_up(step.sizes[kColumns], kFloats);
    for (size_t i = 0; i < opcode.columns.size(); ++i) {
      Operand& operand = step.operands[i];
      operand.buffer = code.next();
      operand.offset = code.next();
      for (int32_t& stride : operand.strides) stride = code.next();
      require(allows(opcode.columns[i], operand.strides[kColumns]), "an operand has the wrong column stride");
      if (i > 0 || opcode.name != "seek") check_bounds(operand, step.sizes);
    }
    const int32_t written = step.operands[0].buffer;
    if (opcode.name == "seek") {
      require(written == static_cast<int64_t>(buffers.size()), "windows are out of order");
      declare(step.sizes[kColumns], buffers[step.operands[1].buffer].writable);
    } else if (!only_tests) {
      require(buffers[written].writable, "an instruction writes to an input");
    }
    return step;
  }

  static bool allows(char rule, int32_t stride) {
    return rule == '*' || (stride == 0 && rule != '1') || (stride == 1 && rule != '0');
  }

  void check_bounds(const Operand& operand, const int32_t (&sizes)[kAxes]) const {
    require(static_cast<size_t>(operand.buffer) < buffers.size(), "an operand names no buffer");
    int64_t low = operand.offset, high = operand.offset;
    for (int axis = 0; axis < kAxes; ++axis) {
      const int64_t reach = int64_t{sizes[axis] - 1} * operand.strides[axis];
      (reach < 0 ? low : high) += reach;
      require(0 <= low && high < buffers[operand.buffer].size, "an operand leaves its buffer");
    }
  }
};

}  // namespace jaxrt::machine
