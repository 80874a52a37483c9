// One parallel loop, which any threads may join. The caller always takes part, and never waits for a helper
// to arrive, so a busy machine costs speed and cannot cause a deadlock.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "runtime/abi.h"

namespace jaxrt {

inline constexpr int kMostThreads = 64;

// Waking a sleeping thread takes longer than many kernels do. So a helper lingers after a loop, and the next
// one finds it awake.
inline constexpr auto kLinger = std::chrono::microseconds(60);

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

inline void run_alone(int64_t count, char* memory, jaxrt_task task, const void* closure) {
  for (jaxrt_worker worker{memory, -1}; worker.previous + 1 < count; ++worker.previous) {
    task(closure, worker.previous + 1, worker);
  }
}

class Loop {
 public:
  // `recruit()` asks for helpers. The caller's tasks have `memory`, and a helper's `bytes` of its own.
  template <class Recruit>
  void run(int threads, int64_t count, int64_t bytes, char* memory, jaxrt_task task, const void* closure,
           const Recruit& recruit) {
    task_ = task, closure_ = closure, bytes_ = bytes, share_count_ = threads;
    tickets_.store(0, std::memory_order_relaxed);
    for (int s = 0; s < threads; ++s) {
      shares_[s].next.store(count / threads * s + count % threads * s / threads, std::memory_order_relaxed);
      shares_[s].end = count / threads * (s + 1) + count % threads * (s + 1) / threads;
    }
    open_ = ++serial_;
    recruit();
    drain(0, memory);
    open_ = 0;
    for (int spins = 0; visitors_ != 0; ++spins) {
      // A visitor that takes this long may have lost its core, perhaps to this very thread.
      spins < 4096 ? relax() : std::this_thread::yield();
    }
  }

  bool is_news(uint64_t seen) const {
    const uint64_t serial = open_;
    return serial != 0 && serial != seen;
  }

  // Helps, if a loop is open that this thread has not `seen`. `memory(bytes)` may give null, to decline.
  template <class Memory> bool visit(uint64_t& seen, const Memory& memory) {
    const uint64_t serial = open_.load(std::memory_order_relaxed);
    if (serial == 0 || serial == seen) return false;
    // The owner closes the loop and then waits for its visitors, so one who finds it open is safe.
    ++visitors_;
    if (open_ == serial) {
      if (char* own = memory(bytes_)) drain(++tickets_, own);
    }
    --visitors_;
    seen = serial;
    return true;
  }

 private:
  // A run of neighbouring tasks. A thread ends its own share before it takes from the others, so that it
  // reads memory in one stream.
  struct alignas(64) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
  };

  void drain(int first, char* memory) {
    jaxrt_worker worker{memory, -1};
    for (int s = 0; s < share_count_; ++s) {
      Share& share = shares_[(first + s) % share_count_];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int64_t i = share.next.fetch_add(1, std::memory_order_relaxed);
        if (i < share.end) task_(closure_, i, worker), worker.previous = i;
      }
    }
  }

  alignas(64) std::atomic<uint64_t> open_{0};  // The loop's serial number while helpers may join, else 0.
  std::atomic<int> visitors_{0}, tickets_{0};
  int share_count_ = 0;
  uint64_t serial_ = 0;
  int64_t bytes_ = 0;
  jaxrt_task task_ = nullptr;
  const void* closure_ = nullptr;
  Share shares_[kMostThreads];
};

}  // namespace jaxrt
