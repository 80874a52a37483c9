// A kernel's host in a session: its own threads, and working memory that was planned when it started.
#pragma once

#include <condition_variable>
#include <mutex>

#include "engine/program.h"
#include "runtime/loop.h"

namespace jaxrt {

// Zeroed memory, aligned to a cache line. The system backs a large block only as it is used.
class Block {
 public:
  explicit Block(int64_t bytes);

  char* data() const { return data_; }

 private:
  std::unique_ptr<void, void (*)(void*)> memory_;
  char* data_;
};

class Team : public jaxrt_host {
 public:
  explicit Team(const Rehearsal& needs);
  ~Team() { stop(); }

 private:
  void run(int64_t count, jaxrt_task task, const void* closure);
  void help(char* memory);
  void stop();

  const int64_t own_bytes_;
  const Block shared_, own_;
  Loop loop_;
  std::mutex mutex_;
  std::condition_variable alarm_;
  std::atomic<int> sleepers_{0};
  bool is_stopping_ = false;
  std::vector<std::thread> helpers_;
};

}  // namespace jaxrt
