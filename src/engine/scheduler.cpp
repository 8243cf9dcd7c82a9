#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

namespace packdot {
namespace {

constexpr size_t kMostPrefixes = 1024;
/// How often a job waits for another to compute their prefix, and how many do in one pass.
constexpr int kMostDeferrals = 3;
constexpr size_t kMostDeferred = 256;

size_t most_prefixes(const CacheGroups& groups) {
  if (!groups.states()) return kMostPrefixes;
  // Each needs a snapshot, and the running jobs need some too.
  return std::min<size_t>(kMostPrefixes, (groups.states()->shape().snapshots + 1) / 2);
}

PassSize within_states(PassSize capacity, const CacheGroups& groups) {
  if (groups.states())
    capacity.sequences = std::min(capacity.sequences, groups.states()->shape().sequences);
  return capacity;
}

}  // namespace

Scheduler::Scheduler(const Decoder& decoder, bool keeps_prefixes)
    : decoder_(decoder),
      groups_(decoder.cache()),
      capacity_(within_states(decoder.capacity(), groups_)),
      prefixes_(groups_, keeps_prefixes ? most_prefixes(groups_) : 0) {}

std::vector<Work> Scheduler::plan() {
  std::erase_if(running_, [](const auto& job) { return !job->cache; });
  std::erase_if(waiting_, [](const auto& job) { return job->has_ended(); });
  pass_.clear();
  room_ = capacity_;
  if (running_.empty()) full_ = false;
  continue_running();
  admit_waiting();
  if (!pass_.empty()) ++counts_.passes;
  return std::exchange(pass_, {});
}

void Scheduler::continue_running() {
  const auto has_prompt = [](const auto& job) { return job->reach() - job->cache->tokens() > 1; };
  const int64_t singles = std::ranges::find_if(running_, has_prompt) - running_.begin();
  // Their padding comes out of the prompts' share, unless a job would then get no token.
  const int64_t padding = decoder_.rows_of_singles(singles) - singles;
  if (room_.tokens - padding >= capacity_.sequences) room_.tokens -= padding;
  for (size_t i = 0; i < running_.size();) {
    if (try_to_add(running_[i], static_cast<int64_t>(running_.size() - i - 1))) {
      ++i;
    } else {
      preempt_youngest();
    }
  }
}

void Scheduler::preempt_youngest() {
  running_.back()->cache.reset();
  waiting_.push_front(std::move(running_.back()));
  running_.pop_back();
  full_ = true;
  ++counts_.preemptions;
}

void Scheduler::admit_waiting() {
  size_t deferred = 0;
  while (!full_ && deferred < std::min(waiting_.size(), kMostDeferred) && room_.tokens > 0 &&
         room_.sequences > 0 && room_.predictions > 0) {
    const auto place = waiting_.begin() + static_cast<ptrdiff_t>(deferred);
    const std::shared_ptr<Job> job = *place;
    auto [cache, common] =
        prefixes_.find(std::span(job->tokens).first(job->next_prediction), job->adapter);
    job->cache = std::move(cache);
    const int64_t reused = job->cache->tokens();
    if (job->deferrals < kMostDeferrals && would_repeat(*job)) {
      job->cache.reset();
      ++job->deferrals;
      ++deferred;
      continue;
    }
    job->branch = common - common % groups_.fork_step();
    if (!try_to_add(job, 0)) {
      job->cache.reset();
      full_ = !running_.empty();
      if (!job->has_ended()) return;
    } else {
      running_.push_back(job);
      if (!job->reused_tokens) {
        job->reused_tokens = reused;
        counts_.prompt_tokens += job->prompt_tokens;
        counts_.reused_tokens += reused;
      }
    }
    waiting_.erase(place);
  }
}

bool Scheduler::would_repeat(const Job& job) const {
  const int64_t next = job.cache->tokens() + groups_.fork_step();
  if (!prefixes_.keeps_any() || next > job.next_prediction) return false;
  const auto head = std::span(job.tokens).first(next);
  return std::ranges::any_of(pass_, [&](const Work& work) {
    const bool in_prompt = work.first < work.job->prompt_tokens;
    return in_prompt && work.job->adapter == job.adapter &&
           common_length(head, work.job->tokens) == next;
  });
}

bool Scheduler::try_to_add(const std::shared_ptr<Job>& job, int64_t others) {
  const int64_t first = job->cache->tokens();
  int64_t end = std::min({job->reach(), first + room_.tokens - others,
                          job->next_prediction + room_.predictions - others});
  const bool to_branch = first < job->branch && job->branch <= end;
  if (to_branch) end = job->branch;
  for (;;) {
    try {
      job->cache->grow(end - first, to_branch);
      break;
    } catch (const OutOfMemory&) {
      job->cache->truncate(first);
      if (prefixes_.evict()) continue;
      // Nothing is left that could make room.
      const auto is_it = [&](const auto& other) { return other == job; };
      if (std::ranges::all_of(running_, is_it)) job->fail(std::current_exception());
      return false;
    }
  }
  const int64_t predictions = std::max<int64_t>(end - job->next_prediction, 0);
  job->next_prediction += predictions;
  pass_.push_back({job, first, end, predictions});
  room_ = {room_.tokens - (end - first), room_.sequences - 1, room_.predictions - predictions};
  return true;
}

void Scheduler::settle(std::span<const Work> pass) {
  for (const auto& [job, first, end, predictions, drafts] : pass) {
    if (!job->cache) continue;
    // Before a window moves on, or a later snapshot displaces the one that a fork needs.
    for (const int64_t mark : {job->branch, job->prompt_tokens}) {
      if (first < mark && mark <= end)
        prefixes_.add(std::span(job->tokens).first(mark), *job->cache);
    }
    job->cache->retire();
    if (end == job->end) release(*job, true);
  }
}

void Scheduler::release(Job& job, bool keep_prefix) {
  if (!job.cache) return;
  const int64_t known = std::min<int64_t>(job.cache->tokens(), std::ssize(job.tokens));
  if (keep_prefix) prefixes_.add(std::span(job.tokens).first(known), *job.cache);
  job.cache.reset();
  full_ = false;
}

void Scheduler::forget_prefixes() {
  while (prefixes_.evict()) {
  }
}

void Scheduler::report(EngineStatus& status) const {
  status.running =
      std::ranges::count_if(running_, [](const auto& job) { return job->cache != nullptr; });
  status.waiting = std::ssize(waiting_);
  status.cache_bytes_in_use = groups_.bytes_in_use();
  status.passes = counts_.passes;
  status.prompt_tokens = counts_.prompt_tokens;
  status.reused_tokens = counts_.reused_tokens;
  status.preemptions = counts_.preemptions;
}

}  // namespace packdot
