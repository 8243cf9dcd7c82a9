#include "models/flux/text_encoder.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "families/family.h"
#include "families/tensor_table.h"
#include "io/convert.h"
#include "io/input_file.h"
#include "io/tokenizer_keys.h"
#include "models/flux/checks.h"
#include "models/flux/fingerprint.h"
#include "models/flux/linear_type.h"
#include "models/flux/text_cache.h"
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
  const ModelSpec settings = spec_of(checkpoint.metadata);
  check(!taps.empty(), "the text encoder needs a layer to read");
  for (const int tap : taps) {
    check(tap >= 1 && tap <= settings.layers,
          "the text encoder has {} layers, so it cannot be read after {}", settings.layers, tap);
  }
  const int layers = std::ranges::max(taps);
  checkpoint.metadata.set(settings.architecture + ".block_count", layers);
  const std::string pattern = settings.architecture + ".attention.sliding_window_pattern";
  if (const auto* flags = std::get_if<std::vector<bool>>(checkpoint.metadata.find(pattern))) {
    std::vector<bool> first = *flags;
    first.resize(layers);
    checkpoint.metadata.set(pattern, first);
  }
  std::erase_if(checkpoint.tensors, [&](const CheckpointTensor& tensor) {
    return layer_named(tensor.name) >= layers || tensor.name.starts_with("output.");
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

/// For a text encoder's identity.
std::string rarer_settings(const ModelSpec& spec) {
  std::string text = fmt::format(", scales {} {}", spec.embedding_scale, spec.residual_scale);
  for (const LayerSpec& layer : spec.layer_specs) {
    text += fmt::format(", window {}", std::get<AttentionSpec>(layer.mixer).window);
    if (const auto* experts = std::get_if<ExpertsSpec>(&layer.feed_forward)) {
      text += fmt::format(" choosing {} {}", experts->chosen, experts->normalize);
    }
  }
  return text;
}

/// Copies the residual stream after some layers to the context.
class TappedPass final : public ForwardPass {
 public:
  TappedPass(const SinglePassCache& cache, const Tensor& positions, std::span<const int> taps,
             const Tensor& context)
      : cache_(cache), positions_(positions), taps_(taps), context_(context) {}

  void attend(ProgramBuilder& builder, AttentionCall call) override {
    attend_in_one_pass(builder, cache_, positions_, call);
  }

  void recur(ProgramBuilder& /*builder*/, int /*layer*/, DeltaNet /*op*/) override {
    fail("a text encoder has no recurrent state");
  }

  void after_layer(ProgramBuilder& builder, int layer, const Tensor& x) override {
    for (int64_t tap = 0; tap < std::ssize(taps_); ++tap) {
      if (taps_[tap] == layer + 1)
        builder.add(WeightedSum{x, context_.slice_cols(tap * x.cols, x.cols)});
    }
  }

 private:
  const SinglePassCache& cache_;
  Tensor positions_;
  std::span<const int> taps_;
  Tensor context_;
};

}  // namespace

TextEncoder::TextEncoder(const Checkpoint& checkpoint, Device device, const ImageOptions& options)
    : device_(std::move(device)),
      taps_(options.text_layers),
      tokens_(options.text_tokens),
      warn_(options.denoiser.warn),
      text_cache_(options.denoiser.text_cache),
      checkpoint_(first_layers(checkpoint, taps_)),
      spec_(model_spec(checkpoint_)),
      quantize_(options.denoiser.quantize),
      tokenizer_(checkpoint.metadata),
      padding_(padding_of(checkpoint.metadata, tokenizer_)) {
  check(spec_.recurrent_layers == 0 && spec_.rotation.size == 0,
        "a text encoder with DeltaNet layers or rotated weights is not supported");
  check(!spec_.post_norms, "a Gemma model as the text encoder is not supported");
  check_text({.tokens = tokens_});
  check_context(spec_, tokens_);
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
  if (network_) return;
  if (!text_cache_.empty()) identity();
  network_ =
      Network::load(type_.empty() ? checkpoint_ : convert_tensors(checkpoint_, type_, quantize_),
                    spec_, device_, {.tokens = tokens_});
  checkpoint_ = {};
}

std::vector<float> TextEncoder::encode(std::vector<Token> tokens) {
  load();
  const SinglePassCache cache(device_, tokens_, spec_.kv_heads, spec_.head_size);
  cache.limit(device_, static_cast<int32_t>(tokens.size()));
  tokens.resize(tokens_, padding_);
  const Buffer ids = to_device(device_, tokens);
  std::iota(tokens.begin(), tokens.end(), 0);
  const Buffer positions = to_device(device_, tokens);
  const Buffer context = device_.allocate(DType::F32, tokens_, context_width());
  TappedPass pass(cache, positions, taps_, context);
  pass.ids = ids;
  ProgramBuilder builder(device_, tokens_);
  std::vector<Op> ops = builder.build([&] { network_->add_layers(builder, pass); });
  const Program program = device_.record(std::move(ops));
  program.run();
  return to_host(device_, context);
}

const std::string& TextEncoder::identity() {
  if (identity_.empty()) {
    RopeSettings settings = spec_.ropes.front().settings;
    settings.divisors.clear();  // they are among the tensors
    const RopeTable rope = rope_table(settings);
    identity_ = fmt::format("{} {} as '{}' {}, eps {}, rope {} {}, after {}, padded with {}",
                            spec_.architecture,
                            fingerprint_of(checkpoint_.tensors, has_v1_entries(text_cache_)), type_,
                            quantize_.group, spec_.norm_eps, fmt::join(rope.frequencies, " "),
                            rope.magnitude, fmt::join(taps_, " "), padding_);
    const float scale = std::get<AttentionSpec>(spec_.layer_specs.front().mixer).scale;
    if (scale != 0) identity_ += fmt::format(", scale {}", scale);
    if (spec_.experts > 0 || spec_.sliding_window > 0) identity_ += rarer_settings(spec_);
  }
  return identity_;
}

}  // namespace packdot::flux
