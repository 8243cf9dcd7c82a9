#include "models/draft/sources.h"

#include <algorithm>
#include <array>

#include "core/check.h"
#include "families/tensor_table.h"
#include "io/embedding_keys.h"
#include "io/tokenizer_keys.h"

namespace packdot {
namespace {

/// Models of one family pad their tables to different multiples.
constexpr int kMostVocabularyPadding = 512;

void check_same_vocabulary(const Checkpoint& model, int size, const Checkpoint& draft) {
  const int draft_size = model_spec(draft).vocabulary;
  const auto* own = model.metadata.texts(tokenizer_keys::kTokens);
  const auto* other = draft.metadata.texts(tokenizer_keys::kTokens);
  const bool spelled = own != nullptr && other != nullptr;
  check(std::abs(size - draft_size) <= (spelled ? kMostVocabularyPadding : 0),
        "the draft model's vocabulary has {} tokens, but the model's has {}", draft_size, size);
  if (!spelled) return;
  const auto [token, draft_token] = std::ranges::mismatch(*own, *other);
  if (token == own->end() || draft_token == other->end()) return;
  fail("the draft model has another vocabulary: its token {} is '{:.100}', not '{:.100}'",
       token - own->begin(), *draft_token, *token);
}

/// Its cache is f16, whose pages can be cut anywhere. A step takes up to two tokens of a sequence.
ModelOptions draft_model_options(const ModelOptions& target, const ModelSpec& spec) {
  const int longest = spec.unplaced_window > 0 ? spec.unplaced_window : spec.trained_context;
  return {.context = std::min(target.context, longest),
          .sequences = target.sequences,
          .batch_tokens = std::max(target.batch_tokens, 2 * target.sequences),
          .snapshot_memory = target.snapshot_memory};
}

}  // namespace

std::optional<DraftSource> find_draft_source(std::string_view name) {
  constexpr auto kSourceNames = std::to_array<std::string_view>({"auto", "none", "ngram", "mtp"});
  const auto found = std::ranges::find(kSourceNames, name);
  if (found == kSourceNames.end()) return std::nullopt;
  return static_cast<DraftSource>(found - kSourceNames.begin());
}

ModelSpec spec_for_drafts(const Checkpoint& checkpoint, const DraftOptions& options) {
  check(options.source <= DraftSource::Mtp, "unknown source of drafts {}",
        static_cast<int>(options.source));
  check(options.tokens >= 0 && options.tokens <= DraftOptions::kMostTokens,
        "a pass can verify 0 to {} drafts, not {}", DraftOptions::kMostTokens, options.tokens);
  if (options.source == DraftSource::None && options.tokens > 0)
    warn("the number of drafts (--draft-tokens) does nothing without a source of them");
  ModelSpec spec = model_spec(checkpoint);
  if (options.model) {
    check(options.source == DraftSource::Auto, "a draft model excludes other sources of drafts");
    check(embedding_keys::has_head(options.model->metadata), "the draft model has no output head");
    check_same_vocabulary(checkpoint, spec.vocabulary, *options.model);
    return spec;
  }
  if (options.source == DraftSource::Mtp) return with_mtp(std::move(spec), checkpoint);
  if (options.source != DraftSource::Auto || !spec.mtp_layer ||
      checkpoint.find(weight_name(TensorRole::MtpProjection, spec.layers)) == nullptr)
    return spec;
  try {
    return with_mtp(spec, checkpoint);
  } catch (const Error& error) {
    warn("the MTP head is left out: {}", error.what());
    return spec;
  }
}

DraftModelPlan::DraftModelPlan(const ModelOptions& target, const Device& device)
    : checkpoint_(target.draft.model),
      device_(device),
      spec_(model_spec(*checkpoint_)),
      options_(draft_model_options(target, spec_)),
      cache_(spec_, options_, device) {}

uint64_t DraftModelPlan::bytes_besides_cache() const {
  uint64_t bytes = pass_bytes(spec_, options_);
  for (const CheckpointTensor& tensor : checkpoint_->tensors) bytes += tensor.nbytes;
  return bytes;
}

std::unique_ptr<Decoder> DraftModelPlan::load() const {
  return std::make_unique<Decoder>(*checkpoint_, spec_, device_, options_,
                                   cache_.needed_bytes(device_),
                                   [&](const LayerSplit&) { return cache_; });
}

}  // namespace packdot
