#include "xla/team.h"

#include <algorithm>
#include <new>

#include "runtime/loop.h"

namespace jaxrt {
namespace {

// Working memory that only grows.
class Scratch {
 public:
  ~Scratch() { operator delete(data_, kAlignment); }

  // What an earlier call returned is no longer valid. Null if there is no memory.
  char* get(int64_t bytes) {
    if (bytes > bytes_) {
      operator delete(data_, kAlignment);
      data_ = operator new(std::max<int64_t>(bytes, 64), kAlignment, std::nothrow);
      bytes_ = data_ ? bytes : -1;
    }
    return static_cast<char*>(data_);
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  void* data_ = nullptr;
  int64_t bytes_ = -1;
};

thread_local Scratch own_memory, shared_memory;

char* needed(Scratch& scratch, int64_t bytes) {
  if (char* memory = scratch.get(bytes)) return memory;
  throw std::bad_alloc();
}

constexpr int kLoops = 8;

struct Slot {
  alignas(64) std::atomic<bool> taken{false};
  Loop loop;
} slots[kLoops];

alignas(64) std::atomic<int> helpers;  // Those that are queued, working or lingering.

void help(void*) {
  using Clock = std::chrono::steady_clock;
  uint64_t seen[kLoops] = {};
  const auto memory = [](int64_t bytes) { return own_memory.get(bytes); };
  for (auto deadline = Clock::now() + kLinger; Clock::now() < deadline; relax()) {
    for (int i = 0; i < kLoops; ++i) {
      if (slots[i].loop.visit(seen[i], memory)) deadline = Clock::now() + kLinger;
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

int thread_count(const XLA_FFI_CallFrame* frame) {
  int64_t count = 1;
  XLA_FFI_ThreadPool_NumThreads_Args args{XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr, frame->ctx,
                                          &count};
  if (!succeeded(frame, frame->api->XLA_FFI_ThreadPool_NumThreads(&args))) return 1;
  return static_cast<int>(std::clamp<int64_t>(count, 1, kMostThreads));
}

void* share(jaxrt_host*, int64_t bytes) { return needed(shared_memory, bytes); }

void run(jaxrt_host* host, int64_t count, int64_t bytes, jaxrt_task task, const void* closure) {
  char* memory = needed(own_memory, bytes);
  if (const int threads = static_cast<int>(std::min<int64_t>(host->threads, count)); threads > 1) {
    for (Slot& slot : slots) {
      if (slot.taken.exchange(true, std::memory_order_acquire)) continue;
      const XLA_FFI_CallFrame* frame = static_cast<XlaTeam*>(host)->frame;
      slot.loop.run(threads, count, bytes, memory, task, closure, [&] { recruit(frame, threads - 1); });
      return slot.taken.store(false, std::memory_order_release);
    }
  }
  run_alone(count, memory, task, closure);
}

}  // namespace

XlaTeam::XlaTeam(const XLA_FFI_CallFrame* frame) : jaxrt_host{thread_count(frame), share, run}, frame(frame) {}

}  // namespace jaxrt
