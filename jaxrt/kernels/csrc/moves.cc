// Moves elements of any size, and never looks at their values. moves.py has the contracts.
//
// A bundle may lay any two buffers over each other, so bytes move with memmove.
#include <cstring>

#include "call.h"

namespace jaxrt {
namespace {

constexpr int64_t kTaskBytes = 1 << 16;  // Less is not worth handing to a thread.

int64_t length(const Buffer& buffer) { return buffer.size() * item_bytes(buffer.dtype()); }

// Calls f with an unsigned integer that is as wide as the buffer's elements.
template <class F> void with_bits(const Buffer& buffer, const F& f) {
  switch (item_bytes(buffer.dtype())) {
    case 1: return f(uint8_t{});
    case 2: return f(uint16_t{});
    case 4: return f(uint32_t{});
    case 8: return f(uint64_t{});
    default: require(false, "a buffer has the wrong dtype");
  }
}

// Windows of one shape in a whole array, and the dense array of parts that they are copied to or from.
class Windows {
 public:
  Windows(const Call& call, const Buffer& whole, const Buffer& parts)
      : axes_(call.array("axes")), starts_(call.input(1).data<int32_t>()), rank_(whole.rank()) {
    const Span<int64_t> sizes = call.array("sizes");
    require(0 < rank_ && rank_ <= kMostAxes && sizes.size == rank_, "the window has the wrong rank");
    count = call.input(1).dim(0);
    --axes_.size;  // The last is there only because an attribute cannot be empty.
    require(call.input(1).has_shape({count, axes_.size}), "the starts do not fit the axes");
    for (int64_t axis : axes_) require(0 <= axis && axis < rank_, "an axis is out of range");
    int64_t stride = bytes = item_bytes(whole.dtype());
    for (int64_t axis = rank_ - 1; axis >= 0; --axis) {
      require(0 < sizes[axis] && sizes[axis] <= whole.dim(axis), "the window does not fit");
      sizes_[axis] = sizes[axis], lasts_[axis] = whole.dim(axis) - sizes[axis], strides_[axis] = stride;
      if (bytes == stride) outer_ = axis, run_ = bytes * sizes[axis];
      bytes *= sizes[axis], stride *= whole.dim(axis);
    }
    require(parts.dtype() == whole.dtype() && length(parts) == times(count, bytes), "the parts do not fit");
  }

  // Calls move(place in the whole, place in the parts, bytes) for each run of one window.
  template <class Move> void visit(int64_t window, bool clamp, const Move& move) const {
    int64_t index[kMostAxes], whole = 0;
    std::fill_n(index, rank_, 0);
    for (int64_t i = 0; i < axes_.size; ++i) {
      const int64_t axis = axes_.data[i], start = starts_[window * axes_.size + i];
      index[axis] = std::clamp<int64_t>(start, 0, lasts_[axis]);
      if (!clamp && index[axis] != start) return;
    }
    for (int64_t axis = 0; axis < rank_; ++axis) whole += index[axis] * strides_[axis], index[axis] = 0;
    for (int64_t part = window * bytes; part < (window + 1) * bytes; part += run_) {
      move(whole, part, run_);
      for (int64_t axis = outer_ - 1; axis >= 0; --axis) {
        whole += strides_[axis];
        if (++index[axis] < sizes_[axis]) break;
        whole -= sizes_[axis] * strides_[axis], index[axis] = 0;
      }
    }
  }

  int64_t count, bytes;

 private:
  static constexpr int64_t kMostAxes = 32;

  Span<int64_t> axes_;
  const int32_t* starts_;
  int64_t rank_, outer_, run_;  // Past the `outer_` axes, a window is one run of bytes.
  int64_t sizes_[kMostAxes], lasts_[kMostAxes], strides_[kMostAxes];
};

inline void move(char* to, const char* from, int64_t bytes) {
  if (bytes == 4) std::memmove(to, from, 4);
  else std::memmove(to, from, bytes);
}

}  // namespace
}  // namespace jaxrt

JAXRT_KERNEL(resize) {
  using namespace jaxrt;
  const Buffer x = call.input(0), y = call.output(0);
  const int64_t size = x.size();
  require(size == y.size(), "x differs from the result in size");
  const bool truth = x.holds<bool>() || y.holds<bool>();
  with_bits(x, [&](auto before) {
    with_bits(y, [&](auto after) {
      call.once([&] {
        const auto* from = static_cast<const decltype(before)*>(x.bytes());
        auto* to = static_cast<decltype(after)*>(y.bytes());
        if (truth) std::transform(from, from + size, to, [](auto bits) { return bits != 0; });
        else std::transform(from, from + size, to, [](auto bits) { return bits; });
      });
    });
  });
}

JAXRT_KERNEL(reinterpret) {
  using namespace jaxrt;
  const Buffer x = call.input(0), y = call.output(0);
  require(length(x) == length(y), "x differs from the result in size");
  call.parallel(length(x) > 0, [&](int64_t) { std::memmove(y.bytes(), x.bytes(), length(x)); });
}

JAXRT_KERNEL(take) {
  using namespace jaxrt;
  const Windows windows(call, call.input(0), call.output(0));
  const char* from = static_cast<const char*>(call.input(0).bytes());
  char* to = static_cast<char*>(call.output(0).bytes());
  const int64_t group = ceil_div(kTaskBytes, windows.bytes);
  call.parallel(ceil_div(windows.count, group), [&](int64_t task) {
    for (int64_t i = task * group; i < std::min(windows.count, (task + 1) * group); ++i) {
      windows.visit(i, true, [=](auto whole, auto part, auto n) { move(to + part, from + whole, n); });
    }
  });
}

JAXRT_KERNEL(put) {
  using namespace jaxrt;
  const Buffer old = call.input(0), result = call.output(0);
  require(length(old) == length(result), "the operand differs from the result in size");
  const Windows windows(call, result, call.input(2));
  const char* from = static_cast<const char*>(call.input(2).bytes());
  char* to = static_cast<char*>(result.bytes());
  const bool clamp = call.scalar<bool>("clamp");
  call.once([&] {
    if (old.bytes() != to) std::memmove(to, old.bytes(), length(old));
    for (int64_t i = 0; i < windows.count; ++i) {
      windows.visit(i, clamp, [=](auto whole, auto part, auto n) { move(to + whole, from + part, n); });
    }
  });
}
