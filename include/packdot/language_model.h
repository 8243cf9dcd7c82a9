#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "packdot/checkpoint.h"
#include "packdot/device.h"
#include "packdot/draft_options.h"
#include "packdot/export.h"
#include "packdot/kv_options.h"
#include "packdot/model_spec.h"
#include "packdot/sampler.h"
#include "packdot/tokenizer.h"

namespace packdot {

struct ModelOptions {
  int context = 0;    ///< most tokens in a sequence; 0: the trained context, up to 8192
  int sequences = 1;  ///< most sequences alive at once
  /// Most tokens in one pass; longer inputs take several. 0: 512, or up to 4096 with experts.
  int batch_tokens = 0;
  KvOptions kv;
  /// The most memory, in MiB, for snapshots of recurrent state, at which cuts and forks go on. All
  /// sequences share it, and it is taken as it is needed, for up to 8 snapshots a sequence.
  int snapshot_memory = 1024;
  DraftOptions draft;  ///< for `generate`; DraftSource::None spares an MTP head's memory
  /// Each sequence may pick one of these by its name, besides the checkpoint's own.
  std::vector<Adapter> adapters;
};

/// The cached tokens of one conversation. Its pages return to the model when it is destroyed.
class PACKDOT_API Sequence {
 public:
  Sequence(Sequence&&) noexcept;
  Sequence& operator=(Sequence&&) noexcept;
  ~Sequence();

  std::span<const Token> tokens() const;
  /// Forgets every token from `length` on. A cut inside a compressed or shared page makes the next
  /// batch compute that page's tokens again. With a sliding window, a cut of over 64 tokens can
  /// make it compute them all. Recurrent layers go back to their last snapshot before the cut.
  void truncate(int64_t length);
  /// How many of the tokens the next batch need not compute again.
  int64_t cached_tokens() const;

 private:
  friend class LanguageModel;
  struct State;
  explicit Sequence(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

/// Which of an input's tokens need a prediction of the next.
enum class Predict : uint8_t { None, Last, All };

struct ModelInput {
  Sequence* sequence = nullptr;
  std::span<const Token> tokens;
  Predict predict = Predict::Last;
  /// For `sample`: how many of the sequence's tokens come before the answer, as in History.
  int64_t prompt_tokens = 0;
  /// For `sample`, unless it is empty: bit t % 32 of word t / 32 allows token t.
  std::span<const uint32_t> mask;
};

struct DraftedAnswer;

/// A decoder on one device. docs/families.md lists the families.
class PACKDOT_API LanguageModel {
 public:
  LanguageModel(const Checkpoint& checkpoint, const Device& device,
                const ModelOptions& options = {});
  LanguageModel(LanguageModel&&) noexcept;
  LanguageModel& operator=(LanguageModel&&) noexcept;
  ~LanguageModel();

  /// The one that it was given, or its Device::for_models.
  const Device& device() const;
  const ModelConfig& config() const;
  int context() const;
  int batch_tokens() const;
  size_t weight_bytes() const;
  /// In a sequence that fills the context, with its exact pages.
  size_t kv_bytes_per_token() const;
  /// Of the recurrent layers, for a sequence or a snapshot.
  size_t state_bytes() const;
  /// What all sequences hold now, with their states and snapshots. What is shared counts once.
  size_t kv_bytes_in_use() const;
  /// What Device::describe says of each kind of attention in a decode step.
  std::vector<std::string> attention_kernels() const;
  /// How many distinct experts a layer chose in the latest pass, on average; 0 without experts.
  double mean_chosen_experts() const;

  /// `adapter` names one of ModelOptions::adapters, which it and its forks keep.
  Sequence new_sequence(std::string_view adapter = {});
  /// A new sequence with the tokens of `prefix`, whose full pages and snapshots the two then share.
  Sequence fork(const Sequence& prefix);

  /// Appends each input's tokens to its sequence, all in one batch, and returns the logits
  /// [predictions, vocabulary] in the order of the inputs. Logits that are not finite are refused,
  /// and a refused batch changes nothing.
  std::vector<float> logits(std::span<const ModelInput> inputs);
  /// The same, but returns only the likeliest tokens, chosen on the device.
  std::vector<Token> greedy(std::span<const ModelInput> inputs);
  /// The same, but returns what `sampler` picks from each prediction in turn, on the device.
  std::vector<Token> sample(std::span<const ModelInput> inputs, Sampler& sampler);
  /// One step of speculative decoding. `tokens` are the sequence's next one, and then drafts. In
  /// one pass, it appends that and the drafts for as long as `sampler` picks them itself, and
  /// returns its picks. It leaves out the drafts for which a pass or the cache has no room.
  std::vector<Token> verify(Sequence& sequence, std::span<const Token> tokens, Sampler& sampler,
                            int64_t prompt_tokens = 0);

 private:
  friend class Generator;
  /// The same with drafts of its own. Returns false, and does nothing, if none is likely to pay.
  bool speculate(Sequence& sequence, Token next, DraftedAnswer& answer);

  struct State;
  std::unique_ptr<State> state_;
};

/// Refuses a tokenizer whose vocabulary is not the model's.
PACKDOT_API void check_vocabulary(const Tokenizer& tokenizer, const ModelConfig& config);

}  // namespace packdot
