// realtime CASE...    With one thread, calls that succeed and calls that fail allocate nothing, take no lock,
// make no system call, and keep the caller's floating-point mode. It needs Linux and glibc.
#include <fenv.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <mutex>

#include "play.h"

namespace {

enum Verdict { kClean, kWrongStatus = 10, kAllocated, kLocked, kChangedMode, kSystemCall, kNoFilter };
constexpr const char* kVerdicts[] = {"gave the wrong status", "allocated", "took a lock",
                                     "changed the floating-point mode", "made a system call",
                                     "could not be watched: this kernel has no seccomp filters"};

volatile bool is_watching = false;

void forbid(Verdict verdict) {
  if (is_watching) _exit(verdict);
}

void watch() {
  sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                         BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
                         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
                         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP)};
  const sock_fprog filter{4, rules};
  std::signal(SIGSYS, [](int) { _exit(kSystemCall); });
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) {
    _exit(kNoFilter);
  }
  is_watching = true;
}

// Runs `work` in a child that is watched.
template <class Work> int verdict_of(const Work& work) {
  const pid_t child = fork();
  if (child == 0) watch(), work(), _exit(kClean);
  int status;
  CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status));
  return WEXITSTATUS(status);
}

// Rounds upwards, keeps subnormals, and where the processor can, traps.
void set_odd_mode() {
  feclearexcept(FE_ALL_EXCEPT);
  fesetround(FE_UPWARD);
  feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW | FE_INEXACT);
}

template <class Work> void keep_mode(const Work& work) {
  femode_t before{}, after{};
  set_odd_mode();
  fegetmode(&before), work(), fegetmode(&after);
  fesetmode(FE_DFL_MODE);
  if (std::memcmp(&before, &after, sizeof before)) _exit(kChangedMode);
}

void expect(jaxrt_status status, Call& call, jaxrt_session* session, int64_t last = kAll) {
  keep_mode([&] {
    if (call(session, last) != status) _exit(kWrongStatus);
  });
}

void check_take(jaxrt_bundle* bundle, jaxrt_session* session, const Take& take) {
  std::vector<Call> calls = calls_of(bundle, take.inputs, {5, 1, 0, 11}), refused;
  for (const Arrays& fault : take.faults) refused.push_back(std::move(calls_of(bundle, fault, {kAll})[0]));
  refused.push_back(std::move(calls_of(bundle, take.inputs, {kAll})[0]));
  ++refused.back().inputs[0].rank;
  const auto play_all = [&](int64_t last) {
    for (Call& call : calls) {
      for (Call& other : refused) expect(JAXRT_BAD_INPUT, other, session);
      expect(JAXRT_OK, call, session, last);
    }
  };
  for (int64_t last : {kAll, int64_t{1}, int64_t{3}}) {
    const int verdict = verdict_of([&] { play_all(last); });
    if (verdict >= kWrongStatus) std::fprintf(stderr, "a call %s\n", kVerdicts[verdict - kWrongStatus]);
    CHECK(verdict == kClean);
  }
  play_all(kAll);
  compare(bundle, calls, take.outputs);
}

}  // namespace

#define WATCHED(name, parameters, arguments)  \
  extern "C" void* __libc_##name parameters;  \
  extern "C" void* name parameters noexcept { \
    forbid(kAllocated);                       \
    return __libc_##name arguments;           \
  }
WATCHED(malloc, (size_t bytes), (bytes))
WATCHED(calloc, (size_t count, size_t bytes), (count, bytes))
WATCHED(realloc, (void* old, size_t bytes), (old, bytes))
WATCHED(memalign, (size_t line, size_t bytes), (line, bytes))
extern "C" void* aligned_alloc(size_t line, size_t bytes) noexcept { return memalign(line, bytes); }

// The linker's --wrap sends the library's locks here, with the one that guards a static variable.
extern "C" int __real_pthread_mutex_lock(pthread_mutex_t* mutex);
extern "C" int __wrap_pthread_mutex_lock(pthread_mutex_t* mutex) {
  return forbid(kLocked), __real_pthread_mutex_lock(mutex);
}
extern "C" int __real___cxa_guard_acquire(void* guard);
extern "C" int __wrap___cxa_guard_acquire(void* guard) {
  return forbid(kLocked), __real___cxa_guard_acquire(guard);
}

int main(int count, char** paths) {
  CHECK(count > 1);
  // First, that each watch works.
  CHECK(verdict_of([] { syscall(SYS_getpid); }) == kSystemCall);
  CHECK(verdict_of([] { std::string(100, ' '); }) == kAllocated);
  CHECK(verdict_of([] { std::mutex().lock(); }) == kLocked);
  CHECK(verdict_of([] { keep_mode([] { fesetround(FE_TONEAREST); }); }) == kChangedMode);

  for (int i = 1; i < count; ++i) {
    const Case given(paths[i]);
    jaxrt_bundle* bundle;
    jaxrt_session* session;
    keep_mode([&] { OK(jaxrt_open(given.bundle_path.c_str(), &bundle)); });
    keep_mode([&] { OK(jaxrt_start(bundle, 1, &session)); });
    for (const Take& take : given.takes) {
      check_take(bundle, session, take);
      if (jaxrt_pulse(bundle)) OK(jaxrt_reset(session));
    }
    std::printf("%s: clean on %s\n", given.name(), jaxrt_instructions(bundle));
    jaxrt_stop(session);
    jaxrt_close(bundle);
  }
}
