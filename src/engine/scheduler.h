// Continuous batching: which tokens of which requests make up each pass. It touches no tensor.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "engine/job.h"
#include "engine/prefix_cache.h"
#include "models/decoder.h"

namespace packdot {

/// One job's part of a pass. Its cache has grown to hold it.
struct Work {
  std::shared_ptr<Job> job;
  int64_t first;
  int64_t end;
  int64_t predictions;  ///< at its last positions
  int64_t drafts = 0;   ///< of its last tokens
};

/// Jobs run in the order in which they came. When pages run out, cached prefixes go first, and then
/// the youngest job, which waits and is computed again (pre-emption). So the oldest always gains.
class Scheduler {
 public:
  Scheduler(const Decoder& decoder, bool keeps_prefixes);

  void add(std::shared_ptr<Job> job) { waiting_.push_back(std::move(job)); }
  /// Forgets the jobs that have ended. Empty if none can go on.
  std::vector<Work> plan();
  /// Follows the launch of a pass, once its tokens are known.
  void settle(std::span<const Work> pass);
  /// Frees a job's pages, but for those that later prompts may share.
  void release(Job& job, bool keep_prefix);
  void forget_prefixes();

  void for_each_job(const auto& visit) const {
    for (const auto& job : running_) visit(*job);
    for (const auto& job : waiting_) visit(*job);
  }
  /// Fills in what it knows.
  void report(EngineStatus& status) const;

 private:
  void continue_running();
  void admit_waiting();
  /// Whether the pass computes more of the job's prompt than the prefix cache has.
  bool would_repeat(const Job& job) const;
  /// Adds as much of the job as fits beside a token for each of `others`. False if pages ran out.
  bool try_to_add(const std::shared_ptr<Job>& job, int64_t others);
  void preempt_youngest();

  const Decoder& decoder_;
  const CacheGroups& groups_;
  PassSize capacity_;
  PrefixCache prefixes_;
  std::vector<std::shared_ptr<Job>> running_;  ///< both with the oldest first
  std::deque<std::shared_ptr<Job>> waiting_;
  bool full_ = false;  ///< pages ran out, so admitting a job before one ends would only displace it

  std::vector<Work> pass_;
  PassSize room_;
  EngineStatus counts_;
};

}  // namespace packdot
