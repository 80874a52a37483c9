#include "engine/team.h"

#include <cstdlib>

#include "engine/fence.h"
#include "engine/mode.h"

namespace jaxrt {
namespace {

// So much of a block is backed at once, which is all of a small model's.
constexpr int64_t kTouched = 1 << 20;

}  // namespace

Block::Block(int64_t bytes) : memory_(nullptr, std::free) {
  if (static_cast<uint64_t>(bytes) < SIZE_MAX / 2) memory_.reset(std::calloc(bytes + 64, 1));
  if (!memory_) throw std::bad_alloc();
  data_ = static_cast<char*>(memory_.get()) + (64 - reinterpret_cast<uintptr_t>(memory_.get()) % 64);
  fence(memory_.get(), bytes + 64), unfence(data_, bytes);
  for (int64_t at = 0; at < std::min(bytes, kTouched); at += 4096) static_cast<volatile char*>(data_)[at] = 0;
}

Team::Team(const Rehearsal& needs)
    : jaxrt_host{needs.threads, nullptr, nullptr},
      own_bytes_(round_up(needs.own_bytes, 64)),
      shared_(needs.shared_bytes),
      own_(own_bytes_ * needs.threads) {
  shared = [](jaxrt_host* host, int64_t) -> void* { return static_cast<Team*>(host)->shared_.data(); };
  parallel = [](jaxrt_host* host, int64_t count, int64_t, jaxrt_task task, const void* closure) {
    static_cast<Team*>(host)->run(count, task, closure);
  };
  try {
    for (int i = 1; i < threads; ++i) helpers_.emplace_back(&Team::help, this, own_.data() + i * own_bytes_);
  } catch (...) {
    stop();
    throw;
  }
}

void Team::run(int64_t count, jaxrt_task task, const void* closure) {
  const int wanted = static_cast<int>(std::min<int64_t>(threads, count));
  if (wanted < 2) return run_alone(count, own_.data(), task, closure);
  loop_.run(wanted, count, own_bytes_, own_.data(), task, closure, [&] {
    if (sleepers_ == 0) return;
    // A helper looks for news while it holds the mutex, so it has either seen this loop or is waiting.
    mutex_.lock(), mutex_.unlock();
    alarm_.notify_all();
  });
}

void Team::help(char* memory) {
  using Clock = std::chrono::steady_clock;
  const FloatMode mode;
  for (uint64_t seen = 0;;) {
    for (auto deadline = Clock::now() + kLinger; Clock::now() < deadline; relax()) {
      if (loop_.visit(seen, [&](int64_t) { return memory; })) deadline = Clock::now() + kLinger;
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    // A loop may be over before this thread wakes. It then lingers all the same, for the next.
    if (!is_stopping_ && !loop_.is_news(seen)) alarm_.wait(lock);
    --sleepers_;
    if (is_stopping_) return;
  }
}

void Team::stop() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  alarm_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

}  // namespace jaxrt
