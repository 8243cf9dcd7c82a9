#include "packdot/language_model.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "models/decoder.h"

namespace packdot {
namespace {

constexpr int kDefaultContext = 8192;
constexpr int kMostContext = 1 << 24;  // positions are exact in f32 up to here
constexpr int kMostSequences = 1 << 16;
constexpr int kMostBatchTokens = 1 << 16;

ModelOptions completed(ModelOptions options, const ModelConfig& config) {
  const auto check_range = [](std::string_view name, int value, int most) {
    check(value >= 1 && value <= most, "{} must be 1 to {}, not {}", name, most, value);
  };
  if (options.context == 0) options.context = std::min(config.trained_context, kDefaultContext);
  check_range("the context", options.context, kMostContext);
  check_range("the number of sequences", options.sequences, kMostSequences);
  check_range("the number of tokens in a batch", options.batch_tokens, kMostBatchTokens);
  return options;
}

int64_t predictions_of(const ModelInput& input) {
  if (input.predict == Predict::All) return std::ssize(input.tokens);
  return input.predict == Predict::Last ? 1 : 0;
}

}  // namespace

struct Sequence::State {
  explicit State(std::shared_ptr<PagePool> pool) : pages(std::move(pool)) {}

  PageList pages;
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

void Sequence::truncate(int64_t length) {
  check(length >= 0, "a sequence cannot be cut to {} tokens", length);
  if (length >= std::ssize(tokens())) return;
  state_->tokens.resize(length);
  state_->pages.resize(length);
}

struct LanguageModel::State {
  State(const Checkpoint& checkpoint, const DecoderSettings& settings, const Device& device,
        const ModelOptions& requested)
      : options(completed(requested, settings)), decoder(checkpoint, settings, device, options) {}

  void check_inputs(std::span<const ModelInput> inputs) {
    const int vocabulary = decoder.settings().vocabulary;
    ++batches;
    for (const auto& [sequence, tokens, predict] : inputs) {
      check(sequence != nullptr && sequence->state_ != nullptr, "an input has no sequence");
      Sequence::State& state = *sequence->state_;
      check(state.pages.pool() == decoder.pool().get(), "a sequence belongs to another model");
      check(std::exchange(state.last_batch, batches) != batches,
            "a sequence appears twice in one batch");
      check(!tokens.empty() || predict != Predict::Last, "an input has no token to predict from");
      const size_t length = state.tokens.size() + tokens.size();
      check(std::cmp_less_equal(length, options.context),
            "{} tokens do not fit in the context of {}", length, options.context);
      for (const Token token : tokens) {
        check(token >= 0 && token < vocabulary, "token {} is outside the vocabulary of {}", token,
              vocabulary);
      }
    }
  }

  /// Cuts the inputs into passes, each as full as the decoder allows.
  template <class T>
  void run_passes(std::span<const ModelInput> inputs, std::vector<T>& out) {
    PassSize room = decoder.capacity();
    const auto flush = [&] {
      if (!pieces.empty()) decoder.run(pieces, out);
      pieces.clear();
      room = decoder.capacity();
    };
    pieces.clear();
    for (const ModelInput& input : inputs) {
      const Sequence::State& state = *input.sequence->state_;
      int64_t position = std::ssize(state.tokens);
      for (auto rest = input.tokens; !rest.empty();) {
        if (room.tokens == 0 || room.sequences == 0 || room.predictions == 0) flush();
        const bool all = input.predict == Predict::All;
        const int64_t count =
            std::min({std::ssize(rest), room.tokens, all ? room.predictions : room.tokens});
        const bool ends = count == std::ssize(rest);
        const int64_t predictions = all ? count : ends ? predictions_of(input) : 0;
        pieces.push_back({rest.first(count), position, state.pages.pages(), predictions});
        room = {room.tokens - count, room.sequences - 1, room.predictions - predictions};
        position += count;
        rest = rest.subspan(count);
      }
    }
    flush();
  }

  /// `width` is the number of results in one prediction.
  template <class T>
  std::vector<T> run(std::span<const ModelInput> inputs, int64_t width) {
    check_inputs(inputs);
    int64_t predictions = 0;
    for (const ModelInput& input : inputs) predictions += predictions_of(input);
    std::vector<T> out;
    out.reserve(predictions * width);

    // An input may be a view of some sequence's own tokens, so none grows before all are copied.
    appended.clear();
    try {
      for (const auto& [sequence, tokens, predict] : inputs) {
        sequence->state_->pages.resize(std::ssize(sequence->tokens()) + std::ssize(tokens));
        appended.insert(appended.end(), tokens.begin(), tokens.end());
      }
      run_passes(inputs, out);
    } catch (...) {
      for (const ModelInput& input : inputs) {
        input.sequence->state_->pages.resize(std::ssize(input.sequence->tokens()));
      }
      throw;
    }
    auto next = appended.begin();
    for (const auto& [sequence, tokens, predict] : inputs) {
      std::vector<Token>& held = sequence->state_->tokens;
      held.insert(held.end(), next, next + std::ssize(tokens));
      next += std::ssize(tokens);
    }
    return out;
  }

  ModelOptions options;
  Decoder decoder;
  uint64_t batches = 0;
  // Kept between calls for their memory.
  std::vector<Piece> pieces;
  std::vector<Token> appended;
};

LanguageModel::LanguageModel(const Checkpoint& checkpoint, const Device& device,
                             const ModelOptions& options)
    : state_(std::make_unique<State>(checkpoint, DecoderSettings(checkpoint), device, options)) {}

LanguageModel::LanguageModel(LanguageModel&&) noexcept = default;
LanguageModel& LanguageModel::operator=(LanguageModel&&) noexcept = default;
LanguageModel::~LanguageModel() = default;

const ModelConfig& LanguageModel::config() const { return state_->decoder.settings(); }

int LanguageModel::context() const { return state_->options.context; }

size_t LanguageModel::weight_bytes() const { return state_->decoder.weight_bytes(); }

size_t LanguageModel::kv_bytes_per_token() const {
  return state_->decoder.pool()->bytes_per_token();
}

Sequence LanguageModel::new_sequence() {
  const auto& pool = state_->decoder.pool();
  check(pool->lists() < state_->options.sequences,
        "all {} of the model's sequences are in use; raise ModelOptions::sequences",
        state_->options.sequences);
  return Sequence(std::make_unique<Sequence::State>(pool));
}

std::vector<float> LanguageModel::logits(std::span<const ModelInput> inputs) {
  return state_->run<float>(inputs, config().vocabulary);
}

std::vector<Token> LanguageModel::greedy(std::span<const ModelInput> inputs) {
  return state_->run<Token>(inputs, 1);
}

}  // namespace packdot
