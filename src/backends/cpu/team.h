// Threads that run a whole list of ops in one parallel region.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <span>
#include <vector>

#include "core/math.h"
#include "packdot/ops.h"

namespace packdot::cpu {

inline constexpr int kCacheLine = 64;

/// Cuts an op's buffers out of the workspace. All threads make the same calls, and so agree on the
/// addresses; with no memory, the same calls measure the size.
class Workspace {
 public:
  explicit Workspace(int threads, int thread = 0, std::byte* memory = nullptr)
      : threads_(threads), thread_(thread), memory_(memory) {}

  template <class T>
  T* shared(int64_t count) {
    return take<T>(count, 1, 0);
  }
  /// A buffer for the calling thread alone.
  template <class T>
  T* own(int64_t count) {
    return take<T>(count, threads_, thread_);
  }

  int threads() const { return threads_; }
  size_t used() const { return used_; }

 private:
  template <class T>
  T* take(int64_t count, int copies, int copy) {
    // Processors fetch lines in pairs, so threads keep that far apart.
    const int64_t bytes = round_up(count * int64_t{sizeof(T)}, 2 * kCacheLine);
    const size_t start = used_ + copy * bytes;
    used_ += copies * bytes;
    return memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + start);
  }

  int threads_;
  int thread_;
  std::byte* memory_;
  size_t used_ = 0;
};

class Worker;

class Team {
 public:
  /// Called on every thread for each op.
  using Kernel = void (*)(const Op& op, Worker& worker, Workspace workspace);

  explicit Team(int size) : queues_(size) {}

  int size() const { return static_cast<int>(queues_.size()); }
  void run(std::span<const Op> ops, Kernel kernel, std::byte* workspace);

 private:
  friend class Worker;

  /// How many tasks were taken from one thread's part. Rounds alternate between the two counts, so
  /// that the idle one can be cleared without a second barrier.
  struct alignas(2 * kCacheLine) Queue {
    std::atomic<int64_t> taken[2];
  };

  std::vector<Queue> queues_;
  alignas(2 * kCacheLine) std::atomic<int64_t> arrivals_;
};

/// One thread of a team.
class Worker {
 public:
  Worker(Team& team, int index, int count) : team_(team), index_(index), count_(count) {}

  struct Round {
    Worker& worker;
    int64_t task;

    Round begin() const { return *this; }
    std::default_sentinel_t end() const { return {}; }
    int64_t operator*() const { return task; }
    void operator++() { task = worker.next(); }
    bool operator==(std::default_sentinel_t /*end*/) const { return task < 0; }
  };

  /// A range over this thread's share of the tasks 0 to `tasks` - 1, which ends once all threads
  /// have finished theirs. Every thread must walk it to its end.
  ///
  /// A thread goes through a part of its own in order, which keeps its reads sequential, and then
  /// helps with the others' parts.
  Round share(int64_t tasks);

 private:
  /// The next task, or -1 after waiting for the other threads.
  int64_t next();
  void wait_for_all();

  Team& team_;
  int index_;
  int count_;
  int64_t rounds_ = 0;
  int64_t tasks_ = 0;
  int emptied_ = 0;   ///< parts found empty in this round
  int64_t held_ = 0;  ///< the tasks from here to `held_end_` are taken but not begun
  int64_t held_end_ = 0;
};

}  // namespace packdot::cpu
