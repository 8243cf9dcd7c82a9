#include "backends/cpu/team.h"

#include <algorithm>
#include <thread>

#include "core/parallel.h"

namespace packdot::cpu {
namespace {

/// A few microseconds. A longer wait suggests that the thread we wait for needs our core.
constexpr int kSpinsBeforeYielding = 256;
/// A thread takes one part in this many of a queue's remaining tasks. An atomic operation stalls
/// the stream of weights, so they are rare until the end, where single tasks even out the finish.
constexpr int64_t kShareOfRest = 3;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

void Team::run(std::span<const Op> ops, Kernel kernel, std::byte* workspace) {
  arrivals_.store(0, std::memory_order_relaxed);
  for (Queue& queue : queues_) queue.taken[0].store(0, std::memory_order_relaxed);
  run_team(size(), [&](int index, int count) {
    // There may be fewer threads than asked; buffers are laid out for the full team regardless.
    Worker worker(*this, index, count);
    for (const Op& op : ops) kernel(op, worker, Workspace(size(), index, workspace));
  });
}

Worker::Round Worker::share(int64_t tasks) {
  tasks_ = tasks;
  emptied_ = 0;
  team_.queues_[index_].taken[(rounds_ + 1) % 2].store(0, std::memory_order_relaxed);
  return {*this, next()};
}

int64_t Worker::next() {
  if (held_ < held_end_) return held_++;
  for (; emptied_ < count_; ++emptied_) {
    const int owner = (index_ + emptied_) % count_;
    const int64_t first = tasks_ * owner / count_;
    const int64_t size = tasks_ * (owner + 1) / count_ - first;
    std::atomic<int64_t>& taken = team_.queues_[owner].taken[rounds_ % 2];
    const int64_t left = size == 0 ? 0 : size - taken.load(std::memory_order_relaxed);
    if (left <= 0) continue;
    const int64_t wanted = ceil_div(left, kShareOfRest);
    const int64_t place = taken.fetch_add(wanted, std::memory_order_relaxed);
    if (place >= size) continue;
    held_ = first + place;
    held_end_ = first + std::min(place + wanted, size);
    return held_++;
  }
  wait_for_all();
  return -1;
}

void Worker::wait_for_all() {
  const int64_t everyone = ++rounds_ * count_;
  team_.arrivals_.fetch_add(1, std::memory_order_release);
  for (int spins = 0; team_.arrivals_.load(std::memory_order_acquire) < everyone;) {
    if (spins < kSpinsBeforeYielding) {
      ++spins;
      relax();
    } else {
      std::this_thread::yield();
    }
  }
}

}  // namespace packdot::cpu
