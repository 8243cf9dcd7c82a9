#include "models/draft/stepwise_drafter.h"

#include <algorithm>
#include <utility>

namespace packdot {

StepwiseDrafter::StepwiseDrafter(Decoder& drafter, const Decoder& model)
    : drafter_(drafter),
      is_mtp_(&drafter == &model),
      vocabulary_(model.spec().vocabulary),
      drafted_(model.device().allocate(DType::I32, 1, model.capacity().predictions)) {}

SequenceCache& StepwiseDrafter::cache_of(const Proposal& proposal) const {
  return is_mtp_ ? *proposal.cache : *proposal.cache->in_draft_model;
}

Piece StepwiseDrafter::catch_up(const Proposal& proposal) {
  // After a pass that accepted all, it lacks its own last draft and the token after that.
  constexpr int64_t kUsualLag = 2;
  if (!proposal.cache->in_draft_model)
    proposal.cache->in_draft_model = std::make_unique<SequenceCache>(drafter_.cache());
  SequenceCache& cache = cache_of(proposal);
  for (;;) {
    const int64_t first = cache.tokens();
    const auto rest = proposal.tokens.subspan(first);
    const bool last = std::ssize(rest) <= kUsualLag;
    const Piece piece = {
        last ? rest
             : rest.first(std::min<int64_t>(std::ssize(rest) - 1, drafter_.capacity().tokens)),
        &cache, last ? 1 : 0};
    try {
      cache.grow(std::ssize(piece.tokens));
    } catch (const OutOfMemory&) {
      proposal.cache->in_draft_model.reset();
      return {};
    }
    if (last) return piece;
    drafter_.launch({&piece, 1}, {});
    cache.retire();
  }
}

void StepwiseDrafter::run_steps(std::span<Proposal* const> proposals) {
  static constexpr Token kOnDevice = 0;
  const Device& device = drafter_.device();
  std::vector<Piece> pieces;
  std::vector<Proposal*> active;  // of the pieces
  for (Proposal* proposal : proposals) {
    const Piece piece =
        is_mtp_ ? Piece{proposal->tokens.last(1), proposal->cache, 1} : catch_up(*proposal);
    if (piece.tokens.empty()) continue;
    pieces.push_back(piece);
    active.push_back(proposal);
  }

  std::vector<Proposal*> owners;  // of the drafted tokens; null if the model has no room for one
  for (int64_t depth = 1; !pieces.empty(); ++depth) {
    drafter_.launch(pieces, {.logits = true, .likeliest = true, .of_mtp = is_mtp_},
                    drafter_.likeliest());
    device.copy(drafted_.tensor().slice_cols(std::ssize(owners), std::ssize(pieces)),
                drafter_.likeliest());
    pieces.clear();
    int32_t row = 0;
    for (Proposal* proposal : std::exchange(active, {})) {
      SequenceCache& own = cache_of(*proposal);
      if (!is_mtp_) own.retire();
      const bool fits = proposal->cache->add_draft();
      owners.push_back(fits ? proposal : nullptr);
      if (fits && depth < proposal->length && (is_mtp_ || own.add_draft())) {
        pieces.push_back({{&kOnDevice, 1}, &own, 1, row});
        active.push_back(proposal);
      }
      ++row;
    }
  }

  std::vector<Token> tokens(owners.size());
  device.download(drafted_.tensor().slice_cols(0, std::ssize(tokens)),
                  std::as_writable_bytes(std::span(tokens)));
  for (size_t i = 0; i < tokens.size(); ++i) {
    // Any token serves for a guess that has failed, or that lies in the draft model's padding.
    if (owners[i] != nullptr)
      owners[i]->drafts.push_back(std::clamp(tokens[i], 0, vocabulary_ - 1));
  }
}

void StepwiseDrafter::propose(std::span<Proposal* const> proposals) {
  try {
    run_steps(proposals);
  } catch (...) {
    for (Proposal* proposal : proposals) proposal->cache->in_draft_model.reset();
    throw;
  }
}

}  // namespace packdot
