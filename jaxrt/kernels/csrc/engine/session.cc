// Starts, forks and stops sessions.
#include "engine/session.h"

#include "engine/errors.h"

using namespace jaxrt;

namespace {

template <class Measure> int64_t most(const jaxrt_bundle* bundle, const Measure& measure) {
  int64_t bytes = 0;
  for (const Variant& variant : bundle->variants) bytes = std::max<int64_t>(bytes, measure(variant));
  return bytes;
}

int64_t state_bytes(const Variant& variant) { return variant.state_bytes; }

int64_t work_bytes(const Variant& variant) {
  int64_t bytes = 0;
  for (const Routine& routine : variant.routines) {
    bytes = std::max(bytes, routine.program.spaces()[Routine::kWork].bytes);
  }
  return bytes;
}

int64_t model_bytes(const Variant& variant) {
  int64_t bytes = 0;
  for (int64_t i = 0; i < variant.model_leaves; ++i) bytes += variant.leaves[i].bytes;
  return bytes;
}

int64_t kept_bytes(const Port& port) { return port.bytes(port.rate); }

void fill_initial(jaxrt_session& session, const Variant& variant) {
  for (const Variant::Piece& piece : variant.initial) {
    std::memcpy(session.state.data() + piece.offset, session.bundle->weights + piece.source, piece.bytes);
  }
  session.now = {&variant};
}

jaxrt_bundle* shared(jaxrt_bundle* bundle) { return ++bundle->holders, bundle; }

}  // namespace

jaxrt_session::jaxrt_session(jaxrt_bundle* whole, int threads)
    : bundle(shared(whole), jaxrt_close),
      state(most(whole, state_bytes)),
      work(most(whole, work_bytes)),
      backup(most(whole, [](const Variant& v) { return v.faults.size(); }) ? most(whole, state_bytes) : 0),
      carried(whole->pulse && whole->variants.size() > 1 ? most(whole, model_bytes) : 0),
      buffers(whole->most_buffers),
      team(whole->rehearse(threads)) {
  for (size_t i = 0; whole->pulse && i < whole->input_names.size(); ++i) {
    kept.emplace_back(most(whole, [&](const Variant& variant) { return kept_bytes(variant.inputs[i]); }));
  }
  fill_initial(*this, whole->variants[0]);
}

void jaxrt_session::run(const Routine& routine) {
  char* const spaces[] = {const_cast<char*>(bundle->weights), state.data(), work.data()};
  routine.program.run(spaces, buffers.data(), &team);
}

void jaxrt_session::hold(const jaxrt_tensor* inputs) {
  const Routine* routine = now.variant->hold;
  for (size_t i = 0; routine && i < kept.size(); ++i) {
    const Port& port = now.variant->inputs[i];
    if (port.is_timed() || routine->inputs[i] < 0) continue;
    const void* data = inputs && inputs[i].data ? inputs[i].data : kept[i].data();
    std::memcpy(work.data() + routine->inputs[i], data, port.bytes(1));
  }
  if (routine) run(*routine);
}

void jaxrt_session::initialize(const Variant& variant) {
  std::memset(state.data(), 0, variant.state_bytes);
  fill_initial(*this, variant);
}

void jaxrt_session::resize(const Variant& variant) {
  const Progress before = now;
  const auto& old = before.variant->leaves;
  const int64_t count = std::min(before.variant->model_leaves, variant.model_leaves);
  char* at = carried.data();
  for (int64_t i = 0; i < count; at += old[i++].bytes) {
    std::memcpy(at, state.data() + old[i].offset, old[i].bytes);
  }
  initialize(variant);
  at = carried.data();
  for (int64_t i = 0; i < count; at += old[i++].bytes) {
    std::memcpy(state.data() + variant.leaves[i].offset, at, std::min(old[i].bytes, variant.leaves[i].bytes));
  }
  now.turns = before.turns;
}

jaxrt_status jaxrt_start(jaxrt_bundle* bundle, int threads, jaxrt_session** session) {
  if (session) *session = nullptr;
  if (!bundle || !session) return fail(JAXRT_BAD_INPUT, "the bundle or the session is a null pointer.");
  if (threads < 1 || threads > kMostThreads) {
    return fail(JAXRT_BAD_INPUT, "a session has from 1 to %d threads, and not %d.", kMostThreads, threads);
  }
  return guarded("a session of this bundle",
                 [&] { return *session = new jaxrt_session(bundle, threads), JAXRT_OK; });
}

jaxrt_status jaxrt_fork(const jaxrt_session* session, jaxrt_session** fork) {
  if (fork) *fork = nullptr;
  if (!session || !fork) return fail(JAXRT_BAD_INPUT, "the session or the fork is a null pointer.");
  if (const jaxrt_status status = jaxrt_start(session->bundle.get(), session->team.threads, fork)) {
    return status;
  }
  const Variant& variant = *session->now.variant;
  (*fork)->now = session->now;
  std::memcpy((*fork)->state.data(), session->state.data(), variant.state_bytes);
  for (size_t i = 0; i < session->kept.size(); ++i) {
    std::memcpy((*fork)->kept[i].data(), session->kept[i].data(), kept_bytes(variant.inputs[i]));
  }
  return JAXRT_OK;
}

jaxrt_status jaxrt_reset(jaxrt_session* session) {
  if (!session) return fail(JAXRT_BAD_INPUT, "the session is a null pointer.");
  session->initialize(session->bundle->variants[0]);
  return JAXRT_OK;
}

void jaxrt_stop(jaxrt_session* session) { delete session; }

int64_t jaxrt_frames(const jaxrt_session* session) { return session ? session->frames() : 0; }
