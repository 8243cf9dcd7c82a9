#include "packdot/language_model.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/memory.h"
#include "io/embedding_keys.h"
#include "models/batch_sampler.h"
#include "models/check_token.h"
#include "models/decoder.h"
#include "models/draft/drafted_answer.h"
#include "models/draft/sources.h"
#include "models/draft/verification.h"
#include "ops/sample_weights.h"
#include "runtime/best_device.h"

namespace packdot {
namespace {

ModelSpec spec_with_head(const Checkpoint& checkpoint, const DraftOptions& draft) {
  check(embedding_keys::has_head(checkpoint.metadata), embedding_keys::kNoHeadRefusal);
  return spec_for_drafts(checkpoint, draft);
}

/// All that can be refused before any weight is read.
struct Plans {
  Plans(const ModelSpec& spec, const Device& device, const ModelOptions& requested)
      : options(completed_options(requested, spec, device)), cache(spec, options, device) {
    if (options.draft.model) draft.emplace(options, device);
  }

  uint64_t later_bytes(const Device& device) const {
    return cache.needed_bytes(device) +
           (draft ? draft->bytes_besides_cache() + draft->cache().needed_bytes(device) : 0);
  }

  ModelOptions options;
  CachePlan cache;
  std::optional<DraftModelPlan> draft;
};

int64_t predictions_of(const ModelInput& input) {
  if (input.predict == Predict::All) return std::ssize(input.tokens);
  return input.predict == Predict::Last ? 1 : 0;
}

}  // namespace

struct Sequence::State {
  State(const CacheGroups& cache, int adapter) : pages(cache, adapter) {}
  State(const SequenceCache& prefix, std::vector<Token> tokens)
      : pages(prefix, prefix.tokens()), tokens(std::move(tokens)) {}

  SequenceCache pages;  ///< may end before the tokens do
  std::vector<Token> tokens;
  uint64_t last_batch = 0;
};

Sequence::Sequence(std::unique_ptr<State> state) : state_(std::move(state)) {}
Sequence::Sequence(Sequence&&) noexcept = default;
Sequence& Sequence::operator=(Sequence&&) noexcept = default;
Sequence::~Sequence() = default;

std::span<const Token> Sequence::tokens() const {
  return state_ ? std::span(state_->tokens) : std::span<const Token>();
}

int64_t Sequence::cached_tokens() const { return state_ ? state_->pages.tokens() : 0; }

void Sequence::truncate(int64_t length) {
  check(length >= 0, "a sequence cannot be cut to {} tokens", length);
  if (length >= std::ssize(tokens())) return;
  state_->tokens.resize(length);
  state_->pages.truncate(length);
}

struct LanguageModel::State {
  State(const Checkpoint& checkpoint, const ModelSpec& spec, const Device& device,
        const ModelOptions& requested)
      : State(checkpoint, spec, device, Plans(spec, device, requested)) {}

  State(const Checkpoint& checkpoint, const ModelSpec& spec, const Device& device,
        const Plans& plans)
      : options(plans.options),
        decoder(checkpoint, spec, device, options, plans.later_bytes(device),
                [&](const LayerSplit&) { return plans.cache; }),
        speculator(decoder, plans.draft ? plans.draft->load() : nullptr, options.draft),
        batch_sampler(device, decoder.capacity().predictions) {
    options.draft.model.reset();
    options.adapters.clear();
  }

  void check_inputs(std::span<const ModelInput> inputs) {
    const int vocabulary = decoder.spec().vocabulary;
    ++batches;
    for (const auto& [sequence, tokens, predict, prompt_tokens, mask] : inputs) {
      Sequence::State& state = state_of(sequence);
      check(std::exchange(state.last_batch, batches) != batches,
            "a sequence appears twice in one batch");
      check(!tokens.empty() || predict != Predict::Last, "an input has no token to predict from");
      check(mask.empty() || std::ssize(mask) == mask_words(vocabulary),
            "a mask for {} tokens has {} words, not {}", vocabulary, mask_words(vocabulary),
            mask.size());
      const size_t length = state.tokens.size() + tokens.size();
      check(std::cmp_less_equal(length, options.context),
            "{} tokens do not fit in the context of {}", length, options.context);
      for (const Token token : tokens) check_token(token, vocabulary);
    }
  }

  void run_pass(auto& out) { decoder.run(pieces, out); }

  void run_pass(std::vector<Token>& out, Sampler& sampler) {
    decoder.launch(pieces, {.logits = true});
    const Tensor logits = decoder.logits();
    if (logits.rows == 0) return;
    batch_sampler.clear();
    for (size_t i = 0; i < pieces.size(); ++i) {
      const ModelInput& input = *owners[i];
      const int64_t end = pieces[i].pages->tokens();
      for (int64_t length = end - pieces[i].predictions + 1; length <= end; ++length) {
        batch_sampler.add_draw(
            sampler, {input.sequence->tokens().first(length), input.prompt_tokens}, input.mask);
      }
    }
    Draws draws = batch_sampler.launch(logits);
    for (int64_t row = 0; row < logits.rows; ++row) out.push_back(draws.token(row));
  }

  /// Cuts the inputs into passes, each as full as the decoder allows.
  template <class T, class... How>
  void run_passes(std::span<const ModelInput> inputs, std::vector<T>& out, How&... how) {
    PassSize room = decoder.capacity();
    const auto flush = [&] {
      if (!pieces.empty()) run_pass(out, how...);
      for (const Piece& piece : pieces) piece.pages->retire();
      pieces.clear();
      owners.clear();
      room = decoder.capacity();
    };
    pieces.clear();
    owners.clear();
    for (const ModelInput& input : inputs) {
      auto& [pages, tokens, last_batch] = *input.sequence->state_;
      const int64_t first_predicted = std::ssize(tokens) - predictions_of(input);
      // This starts before the input's tokens if the cache has lost some of the sequence's.
      while (pages.tokens() < std::ssize(tokens)) {
        if (room.tokens == 0 || room.sequences == 0 || room.predictions == 0) flush();
        const int64_t first = pages.tokens();
        const int64_t unpredicted = std::max<int64_t>(first_predicted - first, 0);
        const int64_t count =
            std::min({std::ssize(tokens) - first, room.tokens, unpredicted + room.predictions});
        const int64_t predictions = std::max<int64_t>(count - unpredicted, 0);
        pages.grow(count);
        pieces.push_back({std::span(tokens).subspan(first, count), &pages, predictions});
        owners.push_back(&input);
        room = {room.tokens - count, room.sequences - 1, room.predictions - predictions};
      }
    }
    flush();
  }

  /// `width` is the number of results in one prediction.
  template <class T, class... How>
  std::vector<T> run(std::span<const ModelInput> inputs, int64_t width, How&... how) {
    check_inputs(inputs);
    int64_t predictions = 0;
    for (const ModelInput& input : inputs) predictions += predictions_of(input);
    std::vector<T> out;
    check_allocation(predictions * width * sizeof(T));
    out.reserve(predictions * width);

    // An input may be a view of some sequence's own tokens, so none grows before all are copied.
    appended.clear();
    before.clear();
    for (const auto& [sequence, tokens, predict, prompt_tokens, mask] : inputs) {
      appended.insert(appended.end(), tokens.begin(), tokens.end());
      before.push_back({std::ssize(sequence->tokens()), sequence->state_->pages.tokens()});
    }
    try {
      auto next = appended.begin();
      for (const auto& [sequence, tokens, predict, prompt_tokens, mask] : inputs) {
        std::vector<Token>& held = sequence->state_->tokens;
        held.insert(held.end(), next, next + std::ssize(tokens));
        next += std::ssize(tokens);
      }
      run_passes(inputs, out, how...);
    } catch (...) {
      for (size_t i = 0; i < inputs.size(); ++i) {
        inputs[i].sequence->state_->tokens.resize(before[i].tokens);
        inputs[i].sequence->state_->pages.truncate(before[i].cached);
      }
      throw;
    }
    return out;
  }

  /// The sequence ends with the one token that its cache lacks. `add_drafts` finds the cache grown
  /// by that, grows it further and appends the drafts. Even after a failure, the sequence holds
  /// just the tokens before the last one that the answer has taken.
  void verify(Sequence::State& sequence, DraftedAnswer& answer, const auto& add_drafts) {
    const int64_t known = std::ssize(sequence.tokens);
    int64_t kept = known - 1;
    const auto settle = [&] {
      sequence.tokens.resize(kept);
      kept < known ? sequence.pages.truncate(kept) : sequence.pages.keep(kept);
    };
    try {
      sequence.pages.grow(1);
      add_drafts();
      const int64_t drafts = answer.drafted = std::ssize(sequence.tokens) - known;
      const Piece piece = {.tokens = std::span(sequence.tokens).last(1 + drafts),
                           .pages = &sequence.pages,
                           .predictions = 1 + drafts,
                           .drafts = drafts};
      decoder.launch({&piece, 1}, {.logits = true});
      batch_sampler.clear();
      const Verification verification(batch_sampler, answer.sampler,
                                      {sequence.tokens, answer.prompt_tokens}, drafts,
                                      answer.masks);
      Draws draws = batch_sampler.launch(decoder.logits());
      answer.accepted = verification.accept(draws, [&](Token token, int64_t accepted) {
        kept = known + accepted;
        return answer.take(token);
      });
    } catch (...) {
      settle();
      throw;
    }
    settle();
  }

  Sequence::State& state_of(const Sequence* sequence) const {
    check(sequence != nullptr && sequence->state_ != nullptr, "an input has no sequence");
    check(sequence->state_->pages.belongs_to(decoder.cache()),
          "a sequence belongs to another model");
    return *sequence->state_;
  }

  void check_room_for_sequence() const {
    check(decoder.cache().sequences() < options.sequences,
          "all {} of the model's sequences are in use; raise ModelOptions::sequences",
          options.sequences);
  }

  struct Lengths {
    int64_t tokens;
    int64_t cached;
  };

  ModelOptions options;
  Decoder decoder;
  Speculator speculator;
  BatchSampler batch_sampler;
  uint64_t batches = 0;
  // Kept between calls for their memory.
  std::vector<Piece> pieces;
  std::vector<const ModelInput*> owners;  ///< of the pieces
  std::vector<Token> appended;
  std::vector<Lengths> before;
};

LanguageModel::LanguageModel(const Checkpoint& checkpoint, const Device& device,
                             const ModelOptions& options)
    : state_(load_on_best(device,
                          [&, spec = spec_with_head(checkpoint, options.draft)](const Device& on) {
                            return std::make_unique<State>(checkpoint, spec, on, options);
                          })) {}

const Device& LanguageModel::device() const { return state_->decoder.device(); }

LanguageModel::LanguageModel(LanguageModel&&) noexcept = default;
LanguageModel& LanguageModel::operator=(LanguageModel&&) noexcept = default;
LanguageModel::~LanguageModel() = default;

const ModelConfig& LanguageModel::config() const { return state_->decoder.spec(); }

int LanguageModel::context() const { return state_->options.context; }

int LanguageModel::batch_tokens() const { return state_->options.batch_tokens; }

size_t LanguageModel::weight_bytes() const { return state_->decoder.weight_bytes(); }

size_t LanguageModel::kv_bytes_per_token() const {
  return state_->decoder.cache().bytes_per_token();
}

size_t LanguageModel::state_bytes() const {
  const auto& states = state_->decoder.cache().states();
  return states ? states->shape().slot_bytes() : 0;
}

size_t LanguageModel::kv_bytes_in_use() const { return state_->decoder.cache().bytes_in_use(); }

std::vector<std::string> LanguageModel::attention_kernels() const {
  return state_->decoder.attention_kernels();
}

double LanguageModel::mean_chosen_experts() const { return state_->decoder.mean_chosen_experts(); }

Sequence LanguageModel::new_sequence(std::string_view adapter) {
  state_->check_room_for_sequence();
  const Decoder& decoder = state_->decoder;
  return Sequence(
      std::make_unique<Sequence::State>(decoder.cache(), decoder.adapters().choice_named(adapter)));
}

Sequence LanguageModel::fork(const Sequence& prefix) {
  const Sequence::State& state = state_->state_of(&prefix);
  state_->check_room_for_sequence();
  return Sequence(std::make_unique<Sequence::State>(state.pages, state.tokens));
}

std::vector<float> LanguageModel::logits(std::span<const ModelInput> inputs) {
  return state_->run<float>(inputs, config().vocabulary);
}

std::vector<Token> LanguageModel::greedy(std::span<const ModelInput> inputs) {
  return state_->run<Token>(inputs, 1);
}

std::vector<Token> LanguageModel::sample(std::span<const ModelInput> inputs, Sampler& sampler) {
  const bool plain =
      sampler.is_greedy() && !sampler.penalizes() &&
      std::ranges::all_of(inputs, [](const auto& each) { return each.mask.empty(); });
  return plain ? greedy(inputs) : state_->run<Token>(inputs, 1, sampler);
}

std::vector<Token> LanguageModel::verify(Sequence& sequence, std::span<const Token> tokens,
                                         Sampler& sampler, int64_t prompt_tokens) {
  state_->check_inputs({{{&sequence, tokens}}});
  // A copy, since they may be a view of the sequence.
  const std::vector<Token> given(tokens.begin(), tokens.end());
  if (sequence.cached_tokens() < std::ssize(sequence.tokens()))
    greedy({{{&sequence, {}, Predict::None}}});
  Sequence::State& own = *sequence.state_;
  std::vector<Token> picks;
  DraftedAnswer answer = {sampler, prompt_tokens, [&](Token token) {
                            picks.push_back(token);
                            return true;
                          }};
  const int64_t most = std::min<int64_t>(std::ssize(given) - 1, state_->speculator.most_drafts());
  own.tokens.push_back(given.front());
  state_->verify(own, answer, [&] {
    for (int64_t i = 1; i <= most && own.pages.add_draft(); ++i) own.tokens.push_back(given[i]);
  });
  return picks;
}

bool LanguageModel::speculate(Sequence& sequence, Token next, DraftedAnswer& answer) {
  Speculator& speculator = state_->speculator;
  Sequence::State& own = state_->state_of(&sequence);
  if (!speculator.is_on() || own.pages.tokens() != std::ssize(own.tokens)) return false;
  own.tokens.push_back(next);
  Speculation speculation = {{own.tokens, &own.pages}, answer.record, answer.most};
  if (!speculator.plan({&speculation, 1})) {
    own.tokens.pop_back();
    return false;
  }
  state_->verify(own, answer, [&] {
    speculator.propose({&speculation, 1});
    own.tokens.insert(own.tokens.end(), speculation.drafts.begin(), speculation.drafts.end());
  });
  answer.record->note(answer.drafted, answer.accepted);
  return true;
}

void check_vocabulary(const Tokenizer& tokenizer, const ModelConfig& config) {
  check(tokenizer.size() == config.vocabulary,
        "the tokenizer's vocabulary has {} tokens, but the model's has {}", tokenizer.size(),
        config.vocabulary);
}

}  // namespace packdot
