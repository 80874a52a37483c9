// Turns, pushes and flushes. Each makes all of its checks first. None allocates, locks or throws.
#include <cinttypes>

#include "engine/errors.h"
#include "engine/mode.h"
#include "engine/tensors.h"

namespace jaxrt {
namespace {

constexpr int64_t kAll = INT64_MAX, kLongestFlush = 1 << 24;

// How a stream of `length` ends: a row of the table, continued evenly past its last two pulses.
class End {
 public:
  End(const Variant& variant, int64_t pulse, int64_t length)
      : beyond_(length < variant.regular + 2 * pulse ? 0 : (length - variant.regular) / pulse - 1),
        row_(variant.endings[length - beyond_ * pulse]),
        before_(beyond_ ? variant.endings[length - (beyond_ + 1) * pulse] : row_) {}

  std::string_view refusal() const { return row_.refusal.empty() ? before_.refusal : row_.refusal; }
  int64_t lengths() const { return std::min(row_.lengths.size, before_.lengths.size); }
  int64_t length(int64_t i) const { return continued(row_.lengths.data[i], before_.lengths.data[i]); }
  int64_t frames(int64_t i) const {
    return std::clamp<int64_t>(continued(row_.outputs.data[i], before_.outputs.data[i]), 0, kAll / 2);
  }

 private:
  int64_t continued(uint64_t now, uint64_t before) const { return now + beyond_ * (now - before); }

  const int64_t beyond_;
  const Ending &row_, &before_;
};

// One push or flush: some pulses from where the session stands.
class Job {
 public:
  Job(jaxrt_session& session, const Variant& variant, const jaxrt_tensor* inputs, jaxrt_tensor* outputs,
      int64_t pulses, int64_t last, const End* end = nullptr, const End* in_lap = nullptr)
      : session_(session),
        variant_(variant),
        pulse_(session.bundle->pulse),
        inputs_(inputs),
        outputs_(outputs),
        start_(session.now.pulses),
        waiting_(session.now.waiting),
        pulses_(pulses),
        last_(last),
        end_(end),
        in_lap_(in_lap) {}

  jaxrt_status run() {
    for (size_t i = 0; i < variant_.outputs.size(); ++i) {
      const jaxrt_status status = check_room(session_, variant_.outputs[i], i, outputs_[i], given(i).size());
      if (status) return status;
    }
    if (pulses_ > 0 && !variant_.cuts[end_ ? Cuts::kFlush : Cuts::kPush].first(pulses_, 0).routine) {
      return fail(JAXRT_BAD_FILE, "the bundle is damaged: it lacks a step. Write it anew.");
    }
    const FloatMode mode;
    const jaxrt_session::Progress before = session_.now;
    if (!variant_.faults.empty()) {
      std::memcpy(session_.backup.data(), session_.state.data(), before.variant->state_bytes);
    }
    const bool is_resized = &variant_ != before.variant, is_told = inputs_ && (is_resized || has_news());
    if (is_resized) session_.resize(variant_);
    if (is_told) session_.hold(inputs_);
    if (const char* fault = run_stages()) {
      std::memcpy(session_.state.data(), session_.backup.data(), before.variant->state_bytes);
      session_.now = before;
      return fail(JAXRT_BAD_INPUT, "%s", fault);
    }
    for (size_t i = 0; inputs_ && i < variant_.inputs.size(); ++i) keep(i, is_told);
    for (size_t i = 0; i < variant_.outputs.size(); ++i) {
      label(variant_.outputs[i], outputs_[i], given(i).size());
    }
    session_.now.pulses += pulses_, ++session_.now.turns;
    session_.now.is_given |= inputs_ != nullptr, session_.now.has_ended = end_ != nullptr;
    return JAXRT_OK;
  }

 private:
  struct Range {
    int64_t begin, end;
    int64_t size() const { return end - begin; }
  };

  // The frames of an output that the caller gets.
  Range given(size_t i) const {
    const Port& port = variant_.outputs[i];
    if (!port.is_timed()) return {0, 1};
    const int64_t begin = std::max<int64_t>(start_ * port.rate - port.delay, 0);
    const int64_t end =
        std::max(std::min((start_ + pulses_) * port.rate - port.delay, end_ ? end_->frames(i) : kAll), begin);
    return {end - std::min(end - begin, last_), end};
  }

  bool has_news() const {
    for (size_t i = 0; i < variant_.inputs.size(); ++i) {
      const Port& port = variant_.inputs[i];
      if (port.is_timed() || !inputs_[i].data) continue;
      if (!session_.now.is_given || std::memcmp(inputs_[i].data, session_.kept[i].data(), port.bytes(1))) {
        return true;
      }
    }
    return false;
  }

  // The pulses that the outputs' `last_` frames come from.
  int64_t wanted() const {
    int64_t pulses = 0;
    for (const Port& port : variant_.outputs) {
      pulses = std::max(pulses, port.is_timed() ? last_ / port.rate + (last_ % port.rate > 0) : 0);
    }
    return std::min(pulses, pulses_);
  }

  // Gives the message of a fault, if one happens.
  const char* run_stages() {
    const Cuts::Kind kind = end_ ? Cuts::kFlush : last_ == 1 ? Cuts::kLastOne : Cuts::kPush;
    const int64_t dropped = kind == Cuts::kPush ? pulses_ - wanted() : 0;
    int64_t done = 0;
    do {
      const int64_t room = end_ ? kAll : variant_.limit / pulse_ - start_ - done;
      const Stage stage = done < dropped ? variant_.cuts[Cuts::kDrop].first(dropped - done, room)
                                         : variant_.cuts[kind].first(pulses_ - done, room);
      if (!stage.routine || (!stage.used && done < pulses_)) break;
      feed(stage, done);
      session_.run(*stage.routine);
      for (size_t f = 0; f < variant_.faults.size() && stage.routine->faults >= 0 && stage.used; ++f) {
        if (session_.work.data()[stage.routine->faults + f]) return variant_.faults[f].data();
      }
      collect(stage, done);
      done += stage.used;
    } while (done < pulses_);
    return nullptr;
  }

  // Copies frames from those that were waiting and then the chunk's, and says how many there were.
  int64_t take(size_t i, Frames to, int64_t first, int64_t count) const {
    const Port& port = variant_.inputs[i];
    const Frames kept{session_.kept[i].data(), port.rate};
    const Frames chunk =
        inputs_ ? Frames{static_cast<char*>(inputs_[i].data), inputs_[i].shape[port.axis]} : Frames{};
    const int64_t waiting = waiting_ * (port.rate / pulse_);
    const int64_t old = std::clamp<int64_t>(waiting - first, 0, count);
    const int64_t fresh = std::clamp<int64_t>(waiting + chunk.count - first - old, 0, count - old);
    copy_frames(port, to, 0, kept, first, old);
    copy_frames(port, to, old, chunk, first + old - waiting, fresh);
    return old + fresh;
  }

  void feed(Stage stage, int64_t done) const {
    const Routine& routine = *stage.routine;
    for (size_t i = 0; i < variant_.inputs.size(); ++i) {
      const Port& port = variant_.inputs[i];
      if (!port.is_timed() || routine.inputs.data[i] < 0) continue;
      const Frames to{session_.work.data() + routine.inputs.data[i], routine.pulses * port.rate};
      const int64_t real = take(i, to, done * port.rate, stage.used * port.rate);
      // Filler that stays in a cache must be data that the model turns into finite numbers.
      if (end_ || !real) copy_frames(port, to, real, {}, 0, to.count - real);
      else for (int64_t at = real; at < to.count; ++at) copy_frames(port, to, at, to, real - 1, 1);
    }
    for (int64_t i = 0; i < std::min(routine.extra_count, end_ ? in_lap_->lengths() : 1); ++i) {
      const int32_t number = static_cast<int32_t>(end_ ? in_lap_->length(i) : stage.used);
      std::memcpy(session_.work.data() + routine.extra + 4 * i, &number, 4);
    }
  }

  void collect(Stage stage, int64_t done) const {
    const Routine& routine = *stage.routine;
    for (size_t i = 0; i < variant_.outputs.size(); ++i) {
      const Port& port = variant_.outputs[i];
      if (routine.outputs.data[i] < 0) continue;
      const Frames from{session_.work.data() + routine.outputs.data[i], routine.output_frames.data[i]};
      const Range all = given(i);
      Range own = all;
      if (port.is_timed()) {
        const int64_t first = (start_ + done) * port.rate - port.delay;
        own = {first + routine.pulses * port.rate - from.count, first + stage.used * port.rate};
      }
      const int64_t begin = std::max(own.begin, all.begin), count = std::min(own.end, all.end) - begin;
      copy_frames(port, {static_cast<char*>(outputs_[i].data), all.size()}, begin - all.begin, from,
                  begin - own.begin, count);
    }
  }

  void keep(size_t i, bool is_told) const {
    const Port& port = variant_.inputs[i];
    if (port.is_timed()) take(i, {session_.kept[i].data(), port.rate}, pulses_ * port.rate, port.rate);
    else if (is_told && inputs_[i].data) std::memcpy(session_.kept[i].data(), inputs_[i].data, port.bytes(1));
  }

  jaxrt_session& session_;
  const Variant& variant_;
  const int64_t pulse_;
  const jaxrt_tensor* const inputs_;  // Null in a flush.
  jaxrt_tensor* const outputs_;
  const int64_t start_, waiting_, pulses_, last_;
  const End *const end_, *const in_lap_;
};

jaxrt_status check_call(const jaxrt_session* session, bool is_stream, bool has_inputs,
                        const jaxrt_tensor* outputs) {
  if (!session) return fail(JAXRT_BAD_INPUT, "the session is a null pointer.");
  const jaxrt_bundle& bundle = *session->bundle;
  if ((!has_inputs && !bundle.input_names.empty()) || (!outputs && !bundle.output_names.empty())) {
    return fail(JAXRT_BAD_INPUT, "the inputs or the outputs are a null pointer.");
  }
  if (is_stream != (bundle.pulse > 0)) {
    return fail(JAXRT_BAD_INPUT, is_stream ? "this bundle takes whole turns. Run it, or bundle a pulsed plan."
                                           : "this bundle is a stream. Push to it, and then flush it.");
  }
  if (session->now.has_ended) {
    return fail(JAXRT_BAD_INPUT, "this stream was flushed, and so has ended. Reset it, or start another.");
  }
  return JAXRT_OK;
}

}  // namespace
}  // namespace jaxrt

using namespace jaxrt;

jaxrt_status jaxrt_run(jaxrt_session* session, const jaxrt_tensor* inputs, jaxrt_tensor* outputs) {
  const Variant* variant;
  int64_t length;
  if (const jaxrt_status status = check_call(session, false, inputs, outputs)) return status;
  if (const jaxrt_status status = match(*session, inputs, variant, length)) return status;
  for (size_t i = 0; i < variant->outputs.size(); ++i) {
    const jaxrt_status status = check_room(*session, variant->outputs[i], i, outputs[i], 1);
    if (status) return status;
  }
  const Routine& routine = variant->routines[0];
  char* const work = session->work.data();
  for (size_t i = 0; i < variant->inputs.size(); ++i) {
    const Frames from{static_cast<char*>(inputs[i].data), 1};
    if (routine.inputs.data[i] >= 0) {
      copy_frames(variant->inputs[i], {work + routine.inputs.data[i], 1}, 0, from, 0, 1);
    }
  }
  const FloatMode mode;
  session->run(routine);
  for (size_t i = 0; i < variant->outputs.size(); ++i) {
    const Frames to{static_cast<char*>(outputs[i].data), 1};
    if (routine.outputs.data[i] >= 0) {
      copy_frames(variant->outputs[i], to, 0, {work + routine.outputs.data[i], 1}, 0, 1);
    }
    label(variant->outputs[i], outputs[i], 1);
  }
  session->now.variant = variant, ++session->now.turns;
  return JAXRT_OK;
}

jaxrt_status jaxrt_push(jaxrt_session* session, const jaxrt_tensor* inputs, jaxrt_tensor* outputs) {
  return jaxrt_push_last(session, inputs, outputs, kAll);
}

jaxrt_status jaxrt_push_last(jaxrt_session* session, const jaxrt_tensor* inputs, jaxrt_tensor* outputs,
                             int64_t last) {
  const Variant* variant;
  int64_t length;
  if (const jaxrt_status status = check_call(session, true, inputs, outputs)) return status;
  if (last < 0) {
    return fail(JAXRT_BAD_INPUT, "last is a number of frames, at least 0, and not %" PRId64 ".", last);
  }
  if (const jaxrt_status status = match(*session, inputs, variant, length)) return status;
  if (session->frames() + length > variant->limit) {
    return fail(JAXRT_BAD_INPUT,
                "the stream has %" PRId64 " frames, and %" PRId64 " more would pass its limit of %" PRId64
                ": %s",
                session->frames(), length, variant->limit, variant->limit_reason.data());
  }
  const int64_t pulse = session->bundle->pulse, total = session->now.waiting + length;
  const jaxrt_status status = Job(*session, *variant, inputs, outputs, total / pulse, last).run();
  if (status == JAXRT_OK) session->now.waiting = total % pulse;
  return status;
}

jaxrt_status jaxrt_flush(jaxrt_session* session, jaxrt_tensor* outputs) {
  if (const jaxrt_status status = check_call(session, true, true, outputs)) return status;
  const Variant& variant = *session->now.variant;
  const int64_t pulse = session->bundle->pulse, length = session->frames(), start = session->now.pulses;
  const int64_t lapped = variant.lap ? std::max<int64_t>(start / variant.lap - 1, 0) * variant.lap : 0;
  const End end(variant, pulse, length), in_lap(variant, pulse, length - lapped * pulse);
  if (const std::string_view refusal = end.refusal(); !refusal.empty()) {
    return fail(JAXRT_BAD_INPUT, "a stream cannot end at a length of %" PRId64 ", %s", length,
                refusal.data());
  }
  int64_t needed = start;
  for (size_t i = 0; i < variant.outputs.size(); ++i) {
    const Port& port = variant.outputs[i];
    if (!port.is_timed() && variant.hold && !session->now.is_given) {
      return fail(JAXRT_BAD_INPUT, "the stream has never been given its inputs. Push before you flush.");
    }
    if (!port.is_timed()) needed = std::max(needed, ceil_div(length, pulse));
    else if (end.frames(i)) needed = std::max(needed, ceil_div(end.frames(i) + port.delay, port.rate));
  }
  if (needed - start > kLongestFlush) {
    return fail(JAXRT_BAD_FILE, "the bundle is damaged: a flush has no end. Write it anew.");
  }
  const jaxrt_status status =
      Job(*session, variant, nullptr, outputs, needed - start, kAll, &end, &in_lap).run();
  if (status == JAXRT_OK) session->now.waiting = 0;
  return status;
}
