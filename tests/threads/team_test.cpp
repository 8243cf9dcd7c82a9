#include "backends/cpu/team.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <vector>

namespace packdot::cpu {
namespace {

/// Stands for an op with x.rows tasks. Each adds to its own counter, and the op's last round checks
/// on every thread that all of them have.
void count_tasks(const Op& any, Worker& worker, Workspace workspace) {
  const Argmax& op = std::get<Argmax>(any);
  int32_t* const counts = op.indices.row<int32_t>(0);
  for (const int64_t task : worker.share(op.x.rows)) ++counts[task];
  if (!std::all_of(counts, counts + op.x.rows, [](int32_t count) { return count == 1; })) {
    ++*workspace.shared<std::atomic<int>>(1);
  }
}

TEST(Team, RunsEachTaskOnceBeforeAnyThreadGoesOn) {
  for (const int threads : {1, 2, 3, 17}) {
    Team team(threads);
    // An odd and an even number of rounds, since the queues alternate and a team is reused.
    for (const int rounds : {101, 100, 1}) {
      std::vector<std::vector<int32_t>> counts(rounds);
      std::vector<Op> ops;
      for (int round = 0; round < rounds; ++round) {
        const int64_t tasks = (round * 7 + 5) % 40;
        counts[round].resize(tasks);
        ops.emplace_back(Argmax{.x = {.rows = tasks}, .indices = {.memory = counts[round].data()}});
      }
      std::atomic<int> early = 0;
      team.run(ops, count_tasks, reinterpret_cast<std::byte*>(&early));
      EXPECT_EQ(early, 0) << threads << " threads";
      for (const auto& round : counts) EXPECT_EQ(std::ranges::count(round, 1), std::ssize(round));
    }
  }
}

TEST(Workspace, KeepsThreadsApartWithinWhatItMeasured) {
  Workspace measure(3);
  measure.own<float>(5);
  measure.shared<float>(100);
  std::vector<std::byte> memory(measure.used());
  const float* end = nullptr;
  for (int thread = 0; thread < 3; ++thread) {
    Workspace workspace(3, thread, memory.data());
    const float* own = workspace.own<float>(5);
    const float* shared = workspace.shared<float>(100);
    EXPECT_GE(own, end);
    end = own + kCacheLine / sizeof(float);
    EXPECT_GE(shared, end);
    EXPECT_LE(reinterpret_cast<const std::byte*>(shared + 100), memory.data() + memory.size());
  }
}

}  // namespace
}  // namespace packdot::cpu
