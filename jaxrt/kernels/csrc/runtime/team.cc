// A parallel loop on XLA's intra-op thread pool.
//
// Waking a sleeping thread takes longer than many kernels do. So a helper that has been borrowed from
// the pool lingers for a moment, and the next kernel finds it awake. The caller always takes part and
// never waits for a helper to arrive, so a busy pool costs speed and cannot cause a deadlock.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "runtime/runtime.h"

namespace {

constexpr int kMaxShares = 64;
constexpr int kMaxLoops = 8;
constexpr auto kLinger = std::chrono::microseconds(60);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A run of neighbouring tasks. A thread ends its own share before it takes from the others, so that it
// reads memory in one stream.
struct alignas(64) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

struct Loop {
  alignas(64) std::atomic<bool> taken;
  alignas(64) std::atomic<uint64_t> open;  // The loop's serial number while helpers may join, else 0.
  std::atomic<int> visitors;
  std::atomic<int> tickets;
  std::atomic<bool> failed;
  int share_count;
  uint64_t serial;
  void (*task)(const void*, int64_t);
  const void* closure;
  Share shares[kMaxShares];

  void drain(int first) {
    try {
      for (int s = 0; s < share_count; ++s) {
        Share& share = shares[(first + s) % share_count];
        while (share.next.load(std::memory_order_relaxed) < share.end) {
          const int64_t i = share.next.fetch_add(1, std::memory_order_relaxed);
          if (i < share.end) task(closure, i);
        }
      }
    } catch (...) {
      failed = true;
    }
  }
};

Loop loops[kMaxLoops];
alignas(64) std::atomic<int> helpers;  // Those that are queued, working or lingering.

void help(void*) {
  using Clock = std::chrono::steady_clock;
  uint64_t seen[kMaxLoops] = {};
  for (auto deadline = Clock::now() + kLinger; Clock::now() < deadline; relax()) {
    for (int i = 0; i < kMaxLoops; ++i) {
      Loop& loop = loops[i];
      const uint64_t serial = loop.open.load(std::memory_order_relaxed);
      if (serial == 0 || serial == seen[i]) continue;
      // The owner closes the loop and then waits for its visitors, so one who finds it open is safe.
      ++loop.visitors;
      if (loop.open == serial) loop.drain(++loop.tickets);
      --loop.visitors;
      seen[i] = serial;
      deadline = Clock::now() + kLinger;
    }
  }
  --helpers;
}

bool succeeded(const XLA_FFI_CallFrame* frame, XLA_FFI_Error* error) {
  if (error == nullptr) return true;
  XLA_FFI_Error_Destroy_Args args{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  frame->api->XLA_FFI_Error_Destroy(&args);
  return false;
}

void recruit(const XLA_FFI_CallFrame* frame, int wanted) {
  for (int missing = wanted - helpers; missing > 0; --missing) {
    ++helpers;
    XLA_FFI_ThreadPool_Schedule_Args args{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr, frame->ctx,
                                          help, nullptr};
    if (!succeeded(frame, frame->api->XLA_FFI_ThreadPool_Schedule(&args))) --helpers;
  }
}

Loop* take_loop() {
  for (Loop& loop : loops) {
    if (!loop.taken.exchange(true, std::memory_order_acquire)) return &loop;
  }
  return nullptr;
}

}  // namespace

int jaxrt_threads(const XLA_FFI_CallFrame* frame) {
  int64_t count = 1;
  XLA_FFI_ThreadPool_NumThreads_Args args{XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr, frame->ctx,
                                          &count};
  if (!succeeded(frame, frame->api->XLA_FFI_ThreadPool_NumThreads(&args))) return 1;
  return static_cast<int>(std::clamp<int64_t>(count, 1, kMaxShares));
}

bool jaxrt_parallel(const XLA_FFI_CallFrame* frame, int64_t count, void (*task)(const void*, int64_t),
                    const void* closure) {
  const int threads = static_cast<int>(std::min<int64_t>(jaxrt_threads(frame), count));
  Loop* loop = threads > 1 ? take_loop() : nullptr;
  if (loop == nullptr) {
    for (int64_t i = 0; i < count; ++i) task(closure, i);
    return true;
  }
  loop->task = task;
  loop->closure = closure;
  loop->share_count = threads;
  loop->tickets.store(0, std::memory_order_relaxed);
  loop->failed.store(false, std::memory_order_relaxed);
  for (int s = 0; s < threads; ++s) {
    loop->shares[s].next.store(count * s / threads, std::memory_order_relaxed);
    loop->shares[s].end = count * (s + 1) / threads;
  }
  loop->open.store(++loop->serial, std::memory_order_release);
  recruit(frame, threads - 1);
  loop->drain(0);
  loop->open = 0;
  for (int spins = 0; loop->visitors != 0; ++spins) {
    // A visitor that takes this long may have lost its core, perhaps to this very thread.
    spins < 4096 ? relax() : std::this_thread::yield();
  }
  const bool failed = loop->failed;
  loop->taken.store(false, std::memory_order_release);
  return !failed;
}
