// fuzz FIRST COUNT CASE...    Runs COUNT rounds from seed FIRST on each case, under sanitizers.
//
// A round damages the bundle, a state or a call, and goes on with whatever the library accepts. Rounds run
// in a child, since a bundle may loop for ever. `fuzz SEED 1 CASE` repeats one.
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <utility>

#include "mutations.h"
#include "play.h"

// A bundle may ask for much memory, and must then be told that there is none.
extern "C" const char* __asan_default_options() {
  return "allocator_may_return_null=1:max_allocation_size_mb=32:quarantine_size_mb=32";
}
extern "C" const char* __ubsan_default_options() { return "print_stacktrace=1"; }

namespace {

struct Tally {
  long seed, opened, ran, changed, restored, refused, slow;
};

Tally* tally;  // Shared with the child.

// Whether it succeeded. If not, the session must be as it was.
template <class Work> bool attempt(jaxrt_session* session, const Work& work) {
  const std::vector<char> before = saved(session);
  if (work() == JAXRT_OK) return true;
  CHECK(*jaxrt_last_error() && saved(session) == before);
  return false;
}

bool attempt_restore(jaxrt_session* session, const std::vector<char>& state) {
  return attempt(session, [&] { return jaxrt_restore_state(session, state.data(), state.size()); });
}

// Whether the calls of a case still suit a damaged bundle's numbers of inputs and outputs.
bool has_ports_of(const jaxrt_bundle* bundle, const jaxrt_bundle* sound) {
  size_t text = std::strlen(jaxrt_notes(bundle));
  for (int v = 0; v < jaxrt_variant_count(bundle); ++v) {
    jaxrt_port port;
    for (int i = 0; jaxrt_input(bundle, v, i, &port) == JAXRT_OK; ++i) text += std::strlen(port.name);
    for (int i = 0; jaxrt_output(bundle, v, i, &port) == JAXRT_OK; ++i) {
      text += std::strlen(port.name);
      for (int64_t length : {int64_t{0}, int64_t{1} << 40}) jaxrt_output_bytes(bundle, i, length);
    }
  }
  return text && jaxrt_input_count(bundle) == jaxrt_input_count(sound) &&
         jaxrt_output_count(bundle) == jaxrt_output_count(sound);
}

class Round {
 public:
  Round(jaxrt_bundle* sound, const Case& given, long seed) : sound_(sound), case_(given), dice_(seed) {}

  void damage_bundle(const Original& original) {
    const Words words = dice_.damaged(original);
    jaxrt_bundle* bundle;
    jaxrt_session* session;
    if (jaxrt_open_memory(words.data(), 8 * words.size(), &bundle)) return CHECK(!bundle);
    ++tally->opened;
    if (has_ports_of(bundle, sound_) && jaxrt_start(bundle, dice_.below(8) ? 1 : 3, &session) == JAXRT_OK) {
      // Each size, length of push and `last` has programs of its own, and the damage is in one of them.
      bool has_run = false, has_changed = false;
      for (int left = jaxrt_pulse(sound_) ? 4 : case_.takes.size(); left > 0; --left) {
        draw_calls();
        const size_t passed = go_on(session, 0);
        has_run |= passed > 0;
        has_changed = has_changed || (passed == calls_.size() && differs_from_sound());
        OK(jaxrt_reset(session));
      }
      tally->ran += has_run, tally->changed += has_changed;
      jaxrt_stop(session);
    }
    jaxrt_close(bundle);
  }

  void damage_state() {
    draw_calls();
    jaxrt_session* session = start(dice_.below(calls_.size() + 1));
    std::vector<char> state = saved(session);
    dice_.damage_state(state);
    if (dice_.below(2)) OK(jaxrt_reset(session));
    if (attempt_restore(session, state)) ++tally->restored, go_on(session, dice_.below(calls_.size()));
    jaxrt_stop(session);
  }

  void damage_call() {
    draw_calls();
    const size_t done = dice_.below(calls_.size());
    jaxrt_session* session = start(done);
    Call& call = calls_[done];
    const auto inputs = call.inputs, outputs = call.outputs;
    for (int left = 8; left > 0; --left, call.inputs = inputs, call.outputs = outputs) {
      std::vector<jaxrt_tensor>& tensors = inputs.empty() || !dice_.below(4) ? call.outputs : call.inputs;
      damage(tensors[dice_.below(tensors.size())]);
      tally->refused += !attempt(session, [&] { return call(session, dice_.near(last_)); });
    }
    jaxrt_stop(session);
  }

 private:
  void draw_calls() {
    take_ = &case_.takes[dice_.below(case_.takes.size())];
    cuts_ = {1 + dice_.below(3), dice_.below(10), 1 + dice_.below(40)};
    std::rotate(cuts_.begin(), cuts_.begin() + dice_.below(3), cuts_.end());
    calls_ = calls_of(sound_, take_->inputs, cuts_);
    last_ = dice_.below(2) ? kAll : dice_.below(3);
  }

  // A session of the sound bundle, after so many of the calls.
  jaxrt_session* start(size_t count) {
    jaxrt_session* session;
    OK(jaxrt_start(sound_, 1, &session));
    for (size_t i = 0; i < count; ++i) OK(calls_[i](session, last_));
    return session;
  }

  // Makes the calls from `first` on, and says how many succeeded.
  size_t go_on(jaxrt_session* session, size_t first) {
    size_t passed = 0;
    for (size_t i = first; i < calls_.size(); ++i) {
      passed += attempt(session, [&] { return calls_[i](session, last_); });
      if (!dice_.below(4)) attempt_restore(session, saved(session));
    }
    jaxrt_session* fork;
    if (!dice_.below(4) && jaxrt_fork(session, &fork) == JAXRT_OK) OK(jaxrt_reset(fork)), jaxrt_stop(fork);
    return passed;
  }

  bool differs_from_sound() {
    const std::vector<Call> damaged = std::exchange(calls_, calls_of(sound_, take_->inputs, cuts_));
    jaxrt_stop(start(calls_.size()));
    const auto same = [](const Call& a, const Call& b) { return a.rooms == b.rooms; };
    return !std::equal(damaged.begin(), damaged.end(), calls_.begin(), same);
  }

  // `bytes` never grows: the library can only believe it.
  void damage(jaxrt_tensor& tensor) {
    int dtype = tensor.dtype;
    switch (dice_.below(7)) {
      case 0: tensor.data = nullptr; break;
      case 1: tensor.bytes = dice_.below(tensor.bytes + 1); break;
      case 2: tensor.rank = dice_.near(tensor.rank); break;
      case 3: dtype = dice_.near(dtype), std::memcpy(&tensor.dtype, &dtype, sizeof dtype); break;
      case 4:
        for (size_t i = 0; i < tensor.bytes; i += 1 + dice_.below(16)) {
          static_cast<char*>(tensor.data)[i] = dice_.below(2) ? -1 : dice_.below(256);
        }
        break;
      default:
        int64_t& size = tensor.shape[dice_.below(std::max(tensor.rank, 1))];
        size = dice_.near(size);
    }
  }

  jaxrt_bundle* const sound_;
  const Case& case_;
  Mutator dice_;
  const Take* take_;
  Words cuts_;
  std::vector<Call> calls_;
  int64_t last_;
};

void check_null_pointers(jaxrt_bundle* bundle, const Case& given) {
  jaxrt_bundle* no_bundle;
  jaxrt_session *session, *no_session;
  OK(jaxrt_start(bundle, 1, &session));
  std::vector<char> state = saved(session);
  Call call = std::move(calls_of(bundle, given.takes[0].inputs, {kAll})[0]);
  jaxrt_tensor *in = call.inputs.data(), *out = call.outputs.data();
  jaxrt_port port;
  for (jaxrt_status status :
       {jaxrt_open(nullptr, &no_bundle), jaxrt_open("", nullptr), jaxrt_open_memory(nullptr, 8, &no_bundle),
        jaxrt_open_memory(&port, 8, nullptr), jaxrt_verify(nullptr), jaxrt_input(nullptr, 0, 0, &port),
        jaxrt_output(bundle, 0, 0, nullptr), jaxrt_input(bundle, -1, 0, &port),
        jaxrt_output(bundle, 0, -1, &port), jaxrt_start(nullptr, 1, &no_session),
        jaxrt_start(bundle, 1, nullptr), jaxrt_start(bundle, 65, &no_session),
        jaxrt_fork(nullptr, &no_session), jaxrt_fork(session, nullptr), jaxrt_reset(nullptr),
        jaxrt_run(nullptr, in, out), jaxrt_run(session, nullptr, out), jaxrt_run(session, in, nullptr),
        jaxrt_push(nullptr, in, out), jaxrt_push(session, nullptr, out), jaxrt_push(session, in, nullptr),
        jaxrt_push_last(session, in, out, -1), jaxrt_flush(nullptr, out), jaxrt_flush(session, nullptr),
        jaxrt_save_state(nullptr, state.data(), state.size()), jaxrt_save_state(session, nullptr, SIZE_MAX),
        jaxrt_restore_state(nullptr, state.data(), state.size()), jaxrt_restore_state(session, nullptr, 8)}) {
    CHECK(status == JAXRT_BAD_INPUT);
  }
  CHECK(jaxrt_save_state(session, state.data(), state.size() - 1) == JAXRT_NO_ROOM);
  CHECK(!no_bundle && !no_session && saved(session) == state);
  CHECK(!*jaxrt_notes(nullptr) && !*jaxrt_instructions(nullptr) && !jaxrt_pulse(nullptr));
  CHECK(!jaxrt_input_count(nullptr) && !jaxrt_output_count(nullptr) && !jaxrt_variant_count(nullptr));
  CHECK(!jaxrt_output_bytes(nullptr, 0, 1) && !jaxrt_frames(nullptr) && !jaxrt_state_bytes(nullptr));
  jaxrt_stop(nullptr), jaxrt_close(nullptr), jaxrt_stop(session);
}

void run_rounds(jaxrt_bundle* bundle, const Case& given, long end) {
  const Original original(given.bundle_path);
  for (; tally->seed < end; ++tally->seed) {
    const itimerval patience{{}, {2, 0}};
    setitimer(ITIMER_PROF, &patience, nullptr);
    Round round(bundle, given, tally->seed);
    if (tally->seed % 16 == 1) round.damage_call();
    else if (tally->seed % 8 == 2) round.damage_state();
    else round.damage_bundle(original);
  }
}

bool fuzz(const Case& given, long first, long count) {
  jaxrt_bundle* bundle;
  OK(jaxrt_open(given.bundle_path.c_str(), &bundle));
  play(bundle, given, 1);
  check_null_pointers(bundle, given);
  bool is_clean = true;
  for (*tally = {first}; tally->seed < first + count; ++tally->seed) {
    std::fflush(stdout);
    const pid_t child = fork();
    if (child == 0) run_rounds(bundle, given, first + count), std::signal(SIGPROF, SIG_IGN), std::exit(0);
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    if (WIFSIGNALED(status) && WTERMSIG(status) == SIGPROF) ++tally->slow;
    else if (status != 0) std::printf("%s FAILED at seed %ld\n", given.name(), tally->seed), is_clean = false;
  }
  jaxrt_close(bundle);
  std::printf("%s, %ld rounds: %ld bundles opened, %ld ran, %ld gave other results; %ld states restored; "
              "%ld calls refused; %ld too slow\n", given.name(), count, tally->opened, tally->ran,
              tally->changed, tally->restored, tally->refused, tally->slow);
  if (count >= 1000) {
    CHECK(tally->changed >= count / 100);  // It shows that damage gets as far as the kernels.
    CHECK(tally->restored > 0 && tally->refused > 0 && tally->slow < count / 100);
  }
  return is_clean;
}

}  // namespace

int main(int count, char** arguments) {
  CHECK(count > 3);
  void* page = mmap(nullptr, sizeof(Tally), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(page != MAP_FAILED);
  tally = static_cast<Tally*>(page);
  bool is_clean = true;
  for (int i = 3; i < count; ++i) {
    is_clean &= fuzz(Case(arguments[i]), std::atol(arguments[1]), std::atol(arguments[2]));
  }
  return !is_clean;
}
