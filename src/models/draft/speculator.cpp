#include "models/draft/speculator.h"

#include <algorithm>
#include <utility>

namespace packdot {

void DraftRecord::note(int64_t count, int64_t kept) {
  if (from_ngrams) return;  // which learn from the tokens themselves
  for (int64_t i = 0; i < std::min(kept + 1, count); ++i) stepwise.observe(i < kept);
}

Speculator::Speculator(Decoder& model, std::unique_ptr<Decoder> draft_model,
                       const DraftOptions& options)
    : model_(model),
      draft_model_(std::move(draft_model)),
      ngrams_(options.source == DraftSource::Ngram ||
              (options.source == DraftSource::Auto && !draft_model_)),
      fixed_length_(options.tokens) {
  if (draft_model_ || model.spec().has_mtp())
    stepwise_.emplace(draft_model_ ? *draft_model_ : model, model);
  costs_ = DraftCosts::of(model, stepwise_ ? &stepwise_->decoder() : nullptr);
  if (!is_on() || !model.device().queues_downloads()) return;
  // Recording takes such a device several steps' time, which a short answer would not win back.
  for (int64_t drafts = 1; drafts <= most_drafts(); ++drafts) model.prepare_to_verify(drafts);
}

int64_t Speculator::most_drafts() const {
  return std::min<int64_t>(
      model_.cache().states() ? DraftOptions::kMostRecurrentTokens : DraftOptions::kMostTokens,
      model_.capacity().predictions - 1);
}

DraftOffer Speculator::offer_of(Speculation& answer) const {
  DraftRecord& record = *answer.record;
  const int64_t tokens = std::ssize(answer.tokens);
  if (ngrams_) record.ngrams.follow(answer.tokens);
  if (std::exchange(record.seen_tokens, tokens) != tokens) record.stepwise.fade();

  const int64_t steps = stepwise_ ? stepwise_->decoder().cache().longest() - tokens + 1 : 0;
  record.from_ngrams = record.ngrams.chance(0) > (steps > 0 ? record.stepwise.chance() : 0);
  DraftOffer offer = {tokens, !record.from_ngrams};
  const int64_t most =
      std::min({answer.most, most_drafts(), record.from_ngrams ? INT64_MAX : steps});
  for (int64_t depth = 0; depth < most; ++depth)
    offer.chances.push_back(record.from_ngrams ? record.ngrams.chance(depth)
                                               : record.stepwise.chance());
  return offer;
}

bool Speculator::plan(std::span<Speculation> answers) const {
  int64_t room = model_.capacity().predictions - std::ssize(answers);
  if (const auto& states = model_.cache().states()) room = std::min(room, states->free_slots());
  if (!is_on() || room <= 0) return false;
  std::vector<DraftOffer> offers;
  offers.reserve(answers.size());
  for (Speculation& answer : answers) offers.push_back(offer_of(answer));
  const std::vector<int64_t> lengths = fixed_length_ > 0
                                           ? equal_lengths(offers, fixed_length_, room)
                                           : best_lengths(offers, costs_, room);
  for (size_t i = 0; i < answers.size(); ++i) answers[i].length = lengths[i];
  return std::ranges::any_of(lengths, [](int64_t length) { return length > 0; });
}

void Speculator::propose(std::span<Speculation> answers) {
  std::vector<Proposal*> stepped;
  for (Speculation& answer : answers) {
    if (answer.length == 0) continue;
    if (!answer.record->from_ngrams) {
      stepped.push_back(&answer);
      continue;
    }
    int64_t count = 0;
    while (count < answer.length && answer.cache->add_draft()) ++count;
    answer.drafts = answer.record->ngrams.drafts(answer.tokens, count);
  }
  if (stepped.empty() || !stepwise_) return;
  stepwise_->propose(stepped);
  // So that a draft model without room is not asked again at every token.
  for (Speculation& answer : answers) {
    if (answer.length > 0 && answer.drafts.empty()) answer.record->note(1, 0);
  }
}

}  // namespace packdot
