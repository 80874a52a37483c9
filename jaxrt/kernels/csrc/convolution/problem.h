// A checked convolution, and how its work is shared between threads.
#pragma once

#include "convolution/output.h"
#include "convolution/strip.h"
#include "convolution/window.h"

namespace jaxrt::windows {

// How a convolution multiplies.
enum class Form {
  kExact,    // The weights are floats.
  kWidened,  // They are bfloat16, and become floats as they are used.
  kPaired,   // They are bfloat16, and the input is rounded too, for the processor's own product.
  kBlocked,  // The same, for its matrix unit.
};

inline constexpr bool kMayPair = kFloats == 16;

// Float weights are [groups, panels, taps * inputs, kPanel]. In bfloat16 two neighbouring rows are interleaved,
// [groups, panels, taps * inputs / 2, kPanel, 2], so that a pair takes the place of a float.
struct Convolution {
  Window window;
  Output output;
  Form form;
  const float *x, *weights;
  int64_t channels, groups;
  int64_t inputs, outputs, panels, depth;  // Of one group.

  explicit Convolution(const Call& call)
      : window(call, call.input(0), call.output(0)),
        output(call),
        form(!call.input(1).holds<BFloat16>()           ? Form::kExact
             : amx::usable()                            ? Form::kBlocked
             : kMayPair && jaxrt_supports("avx512bf16") ? Form::kPaired
                                                        : Form::kWidened),
        x(call.input(0).data<float>()),
        weights(narrow() ? static_cast<const float*>(call.input(1).bytes()) : call.input(1).data<float>()),
        channels(call.input(0).dim(-1)),
        groups(call.input(1).dim(0)) {
    require(groups > 0 && channels > 0, "there are no input channels");
    require(channels % groups == 0 && output.channels % groups == 0, "the groups do not divide the channels");
    inputs = channels / groups;
    outputs = output.channels / groups;
    panels = ceil_div(outputs, kPanel);
    depth = times(window.taps, inputs);
    require(narrow() ? call.input(1).has_shape({groups, panels, stored(depth), kPanel, 2})
                     : call.input(1).has_shape({groups, panels, depth, kPanel}),
            "the weights do not fit the input and output");
  }

  bool narrow() const { return form != Form::kExact; }
  bool paired() const { return kMayPair && form >= Form::kPaired; }
  bool blocked() const { return kMayPair && form == Form::kBlocked; }

  // The rows of a panel that hold so many rows of the weights.
  int64_t stored(int64_t rows) const { return narrow() ? ceil_div(rows, 2) : rows; }

  int64_t strips() const { return ceil_div(panels, kStripPanels); }

  // Some rows of the weights as they are stored. The first must be an even one.
  Strip strip(int64_t group, int64_t strip, Range rows) const {
    const int64_t panel = strip * kStripPanels, stride = stored(depth) * kPanel;
    return {weights + (group * panels + panel) * stride + stored(rows.begin) * kPanel,
            std::min<int64_t>(kStripPanels, panels - panel), stored(rows.size()), stride};
  }
};

// Below this many multiply-adds, a thread costs more to call than it saves.
inline constexpr int64_t kWorkPerThread = 1 << 18;

inline int64_t threads_for(const Call& call, double work) {
  return std::clamp<double>(work / kWorkPerThread, 1, call.threads());
}

// A grid of tasks over rows and strips. No sum is divided, so results never depend on it.
struct Grid {
  int64_t row_parts, strip_parts;

  // Each task prepares its own inputs and fetches its own weights, at about the cost of
  // `kOverhead` more channels and rows, so the best tasks are square and fill every thread.
  static Grid choose(int64_t rows, int64_t most_rows, int64_t strips, int64_t most_strips, int64_t threads) {
    constexpr int64_t kOverhead = 8;
    const int64_t fewest_row_parts = ceil_div(rows, most_rows), fewest = ceil_div(strips, most_strips);
    Grid best{};
    int64_t least = INT64_MAX;
    for (int64_t across = fewest; across <= std::min(strips, fewest + threads); ++across) {
      const int64_t down = std::min(rows, ceil_div(round_up(fewest_row_parts * across, threads), across));
      const int64_t task = (ceil_div(rows, down) + kOverhead) * (ceil_div(strips, across) * kStrip + kOverhead);
      const int64_t cost = ceil_div(down * across, threads) * task;
      if (cost < least) least = cost, best = {down, across};
    }
    return best;
  }

  int64_t tasks() const { return row_parts * strip_parts; }
  Range rows(int64_t total, int64_t task) const { return part(total, row_parts, task / strip_parts); }
  Range strips(int64_t total, int64_t task) const { return part(total, strip_parts, task % strip_parts); }
};

}  // namespace jaxrt::windows
