#include "models/flux/text_encoder.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <numeric>

#include "io/convert.h"
#include "io/input_file.h"
#include "io/tokenizer_keys.h"
#include "models/decoder_layer.h"
#include "models/flux/checks.h"
#include "models/flux/linear_type.h"
#include "models/tensor_index.h"
#include "runtime/single_pass_cache.h"
#include "runtime/transfer.h"

namespace packdot::flux {
namespace {

constexpr std::string_view kBeforePrompt = "<|im_start|>user\n";
constexpr std::string_view kAfterPrompt =
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
constexpr std::string_view kPadding = "<|endoftext|>";

/// A smaller decoder, whose head is its embedding and so takes no memory.
Checkpoint first_layers(Checkpoint checkpoint, const std::vector<int>& taps) {
  const DecoderSettings settings(checkpoint);
  check(!taps.empty(), "the text encoder needs a layer to read");
  for (const int tap : taps) {
    check(tap >= 1 && tap <= settings.layers,
          "the text encoder has {} layers, so it cannot be read after {}", settings.layers, tap);
  }
  const int layers = std::ranges::max(taps);
  checkpoint.metadata.set(settings.architecture + ".block_count", layers);
  std::erase_if(checkpoint.tensors, [&](const CheckpointTensor& tensor) {
    const std::string_view name = tensor.name;
    int layer = 0;
    if (name.starts_with("blk."))
      std::from_chars(name.data() + 4, name.data() + name.size(), layer);
    return layer >= layers || name.starts_with("output.");
  });
  return checkpoint;
}

Token padding_of(const Metadata& metadata, const Tokenizer& tokenizer) {
  if (const auto stated = metadata.integer(tokenizer_keys::kPadding)) {
    check(*stated >= 0 && *stated < tokenizer.size(),
          "the padding token, {}, is outside the vocabulary", *stated);
    return static_cast<Token>(*stated);
  }
  const std::vector<Token> tokens = tokenizer.encode(kPadding, {.control = true});
  check(tokens.size() == 1, "the tokenizer has no token {} to pad with", kPadding);
  return tokens.front();
}

}  // namespace

TextEncoder::TextEncoder(const Checkpoint& checkpoint, Device device, const ImageOptions& options)
    : device_(std::move(device)),
      taps_(options.text_layers),
      tokens_(options.text_tokens),
      warn_(options.denoiser.warn),
      needs_identity_(!options.denoiser.text_cache.empty()),
      checkpoint_(first_layers(checkpoint, taps_)),
      settings_(checkpoint_),
      quantize_(options.denoiser.quantize),
      tokenizer_(checkpoint.metadata),
      padding_(padding_of(checkpoint.metadata, tokenizer_)) {
  check_text({.tokens = tokens_});
  settings_.check_context(tokens_);
  check_decoder_weights(checkpoint_, settings_);
  const bool floats =
      std::ranges::all_of(checkpoint_.tensors, is_float_type, &CheckpointTensor::type);
  type_ = text_encoder_type(options.text_type, options.denoiser.types, floats);
}

std::vector<Token> TextEncoder::tokenize(std::string_view prompt) const {
  const TextRange own = {kBeforePrompt.size(), kBeforePrompt.size() + prompt.size()};
  std::vector<Token> tokens =
      tokenizer_.encode(fmt::format("{}{}{}", kBeforePrompt, prompt, kAfterPrompt),
                        {.control = true, .verbatim = {&own, 1}});
  if (std::ssize(tokens) > tokens_) {
    if (warn_)
      warn_(fmt::format("the prompt is cut to {} of its {} tokens", tokens_, tokens.size()));
    tokens.resize(tokens_);
  }
  return tokens;
}

void TextEncoder::load() {
  if (weights_) return;
  if (needs_identity_) identity();
  weights_ = load_decoder_weights(
      type_.empty() ? checkpoint_ : convert_tensors(checkpoint_, type_, quantize_), settings_,
      device_);
  checkpoint_ = {};
}

std::vector<float> TextEncoder::encode(std::vector<Token> tokens) {
  const DecoderSettings& s = settings_;
  load();
  const SinglePassCache cache(device_, tokens_, s.kv_heads, s.head_size);
  cache.limit(device_, static_cast<int32_t>(tokens.size()));
  tokens.resize(tokens_, padding_);
  const Buffer ids = to_device(device_, tokens);
  std::iota(tokens.begin(), tokens.end(), 0);
  const Buffer positions = to_device(device_, tokens);
  const Buffer x = device_.allocate(DType::F32, tokens_, s.width);
  const Buffer qkv = device_.allocate(DType::F32, tokens_, s.q_width() + 2 * s.kv_width());
  const Buffer attended = device_.allocate(DType::F32, tokens_, s.q_width());
  const Buffer context = device_.allocate(DType::F32, tokens_, context_width());
  const FeedForward feed_forward(device_, s, *weights_, tokens_);
  const Tensor q = qkv.tensor().slice_cols(0, s.q_width());
  const Tensor k = qkv.tensor().slice_cols(s.q_width(), s.kv_width());
  const Tensor v = qkv.tensor().slice_cols(s.q_width() + s.kv_width(), s.kv_width());

  std::vector<Op> ops = {Embed{weights_->embedding, ids, x}};
  for (int i = 0; i < s.layers; ++i) {
    const DecoderLayer& layer = weights_->layers[i];
    ops.emplace_back(project(s, layer.qkv, x, qkv));
    ops.emplace_back(rope_of(s, *weights_, layer, q, k, positions));
    cache.attend(q, k, v, attended, {.causal = true, .scale = s.attention_scale}, ops);
    ops.emplace_back(added(project(s, layer.output, attended, x)));
    feed_forward.add(s, layer, x, ops);
    for (int64_t tap = 0; tap < std::ssize(taps_); ++tap) {
      if (taps_[tap] != i + 1) continue;
      ops.emplace_back(WeightedSum{x, context.tensor().slice_cols(tap * s.width, s.width)});
    }
  }
  const Program program = device_.record(std::move(ops));
  program.run();
  return to_host(device_, context);
}

const std::string& TextEncoder::identity() {
  if (identity_.empty()) {
    const RopeTable rope = rope_table(settings_.rope);
    identity_ = fmt::format("{} {} as '{}' {}, eps {}, rope {} {}, after {}, padded with {}",
                            settings_.architecture, digest_of(checkpoint_.tensors), type_,
                            quantize_.group, settings_.norm_eps, fmt::join(rope.frequencies, " "),
                            rope.magnitude, fmt::join(taps_, " "), padding_);
    if (settings_.attention_scale != 0)
      identity_ += fmt::format(", scale {}", settings_.attention_scale);
  }
  return identity_;
}

}  // namespace packdot::flux
