#include "runtime/state_pool.h"

#include <algorithm>
#include <limits>

#include "core/check.h"
#include "core/sizes.h"

namespace packdot {
namespace {

/// A chat template rewrites the last turn from up to this many tokens before the end of its prompt:
/// those that open the answer and its reasoning.
constexpr int64_t kRewrittenTokens = 16;

/// The snapshot just before that outlasts all that an answer leaves. One that a pass reads or
/// writes is never given up.
constexpr double kWorthOfPrompt = 1e30;
constexpr double kInUse = std::numeric_limits<double>::infinity();

}  // namespace

StatePool::StatePool(const Device& device, const StateShape& shape, std::vector<size_t> members)
    : devices_(device.members()),
      members_(std::move(members)),
      shape_(shape),
      slots_(shape.slots()) {
  members_.resize(shape.layers + 1);
  try {
    for (int layer = 0; layer < shape.layers; ++layer)
      memory_.push_back(
          devices_[members_[layer]].reserve(DType::F32, slots_.count(), shape.floats));
    if (shape.convolution_floats > 0)
      memory_.push_back(device.reserve(DType::F32, slots_.count(), shape.convolution_floats));
  } catch (const Error& error) {
    fail_like(error, "the recurrent state of {} sequences and {} snapshots takes {} ({})",
              shape.sequences, shape.snapshots, readable_size(slots_.count() * shape.slot_bytes()),
              error.what());
  }
  lists_.reserve(shape.sequences);
}

int32_t StatePool::take() {
  int32_t slot = slots_.take();
  if (slot < committed_) return slot;
  try {
    std::vector<std::vector<Tensor>> views(devices_.size());
    for (size_t i = 0; i < memory_.size(); ++i)
      views[members_[i]].push_back(memory_[i].tensor().slice_rows(0, slot + 1));
    for (size_t member = 0; member < views.size(); ++member)
      devices_[member].commit_all(views[member]);
  } catch (...) {
    slots_.release(slot);
    throw;
  }
  committed_ = slot + 1;
  return slot;
}

int32_t StatePool::take_for_snapshot(double worth) {
  if (snapshots_ < shape_.snapshots) {
    try {
      const int32_t slot = take();
      ++snapshots_;
      return slot;
    } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch): an older one may make room
    }
  }
  // To the sequence that needs it most. Slots without a snapshot stay negative.
  std::vector<double> worths(slots_.count(), -1);
  for (const StateList* list : lists_) {
    for (size_t i = 0; i < list->snapshots_.size(); ++i) {
      double& most = worths[list->snapshots_[i].slot];
      most = std::max(most, list->worth_of(i));
    }
  }
  std::ranges::replace(worths, -1, kInUse);
  const auto least = std::ranges::min_element(worths);
  if (*least >= worth) return -1;
  const auto slot = static_cast<int32_t>(least - worths.begin());
  slots_.share(slot);
  for (StateList* list : lists_) {
    if (std::erase_if(list->snapshots_, [&](const auto& each) { return each.slot == slot; }) > 0)
      release_snapshot(slot);
  }
  return slot;
}

void StatePool::release_snapshot(int32_t slot) noexcept {
  if (!slots_.is_shared(slot)) --snapshots_;
  slots_.release(slot);
}

StateList::StateList(std::shared_ptr<StatePool> pool) : pool_(std::move(pool)) {
  pool_->lists_.push_back(this);
}

StateList::StateList(const StateList& other, int64_t tokens) : StateList(other.pool_) {
  snapshots_.reserve(other.snapshots_.size());
  for (const Snapshot& snapshot : other.snapshots_) {
    if (snapshot.tokens > tokens) break;
    snapshots_.push_back(
        {tokens_ = snapshot.tokens, slots_.source = pool_->slots_.share(snapshot.slot)});
  }
  pass_start_ = tokens_;
  prompt_end_ = std::min(other.prompt_end_, tokens);
}

StateList::~StateList() {
  truncate(0);
  pool_->slots_.release(slots_.target);
  std::erase(pool_->lists_, this);
}

double StateList::worth_of(size_t index) const {
  const auto [tokens, slot] = snapshots_[index];
  if (slot == slots_.source || slot == slots_.snapshot) return kInUse;
  const int64_t step = pool_->shape().step;
  const bool last = index + 1 == snapshots_.size();
  const int64_t before = index == 0 ? 0 : snapshots_[index - 1].tokens;
  const int64_t after = last ? tokens_ + step : snapshots_[index + 1].tokens;
  const int64_t rewritten = prompt_end_ - kRewrittenTokens;
  if (tokens <= rewritten && (last || after > rewritten)) return kWorthOfPrompt;
  return static_cast<double>(after - before) / static_cast<double>(tokens_ - tokens + step);
}

void StateList::plan_snapshot(int64_t end, bool to_fork) {
  const int64_t step = pool_->shape().step;
  const int64_t for_prompt = (end - (to_fork ? 0 : kRewrittenTokens)) / step * step;
  const int64_t tokens = for_prompt > tokens_ ? for_prompt : end / step * step;
  if (tokens <= tokens_) return;
  snapshots_.reserve(snapshots_.size() + 1);
  slots_.snapshot = pool_->take_for_snapshot(tokens == for_prompt ? kInUse : kWorthOfPrompt);
  if (slots_.snapshot < 0) return;
  slots_.snapshot_tokens = static_cast<int32_t>(tokens - pass_start_);
  snapshots_.push_back({tokens, slots_.snapshot});
}

void StateList::grow(int64_t count, bool to_fork) {
  try {
    if (slots_.target < 0) slots_.target = pool_->take();
  } catch (const OutOfMemory& error) {
    fail_like(error, "there is no room for a sequence's recurrent state of {} ({})",
              readable_size(pool_->shape().slot_bytes()), error.what());
  }
  if (count > 1) prompt_end_ = tokens_ + count + (to_fork ? kRewrittenTokens : 0);
  plan_snapshot(tokens_ + count, to_fork);
  tokens_ += count;
}

void StateList::add_draft() {
  intermediates_.reserve(intermediates_.size() + 1);
  snapshots_.reserve(snapshots_.size() + 1);
  intermediates_.push_back(pool_->take());
  // An earlier pass has left that state in the sequence's own slot.
  if (tokens_ == pass_start_) std::swap(intermediates_.back(), slots_.target);
  if (slots_.snapshot < 0) plan_snapshot(tokens_ + 1, false);
  ++tokens_;
}

void StateList::retire() noexcept {
  slots_ = {slots_.target, slots_.target};
  pass_start_ = tokens_;
}

void StateList::keep(int64_t tokens) noexcept {
  if (const int64_t rejected = tokens_ - tokens; rejected > 0) {
    std::swap(slots_.target, intermediates_.end()[-rejected]);
    drop_snapshots_after(tokens_ = tokens);
  }
  drop_intermediates();
  retire();
}

void StateList::drop_snapshots_after(int64_t tokens) noexcept {
  for (; !snapshots_.empty() && snapshots_.back().tokens > tokens; snapshots_.pop_back())
    pool_->release_snapshot(snapshots_.back().slot);
}

void StateList::drop_intermediates() noexcept {
  for (; !intermediates_.empty(); intermediates_.pop_back())
    pool_->slots_.release(intermediates_.back());
}

int64_t StateList::kept_by(int64_t tokens) const noexcept {
  if (tokens >= tokens_) return tokens_;
  const auto later = std::ranges::upper_bound(snapshots_, tokens, {}, &Snapshot::tokens);
  return later == snapshots_.begin() ? 0 : std::prev(later)->tokens;
}

void StateList::truncate(int64_t tokens) noexcept {
  if (tokens >= tokens_) return;
  drop_intermediates();
  drop_snapshots_after(tokens);
  pass_start_ = tokens_ = snapshots_.empty() ? 0 : snapshots_.back().tokens;
  slots_ = {snapshots_.empty() ? -1 : snapshots_.back().slot, slots_.target};
  prompt_end_ = std::min(prompt_end_, tokens);
}

}  // namespace packdot
