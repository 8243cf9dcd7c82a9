#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/network.h"
#include "packdot/image_pipeline.h"
#include "packdot/tokenizer.h"

namespace packdot::flux {

/// The first layers of a decoder, which turn a prompt into the transformer's context.
class TextEncoder {
 public:
  /// Checks the model, but loads nothing yet.
  TextEncoder(const Checkpoint& checkpoint, Device device, const ImageOptions& options);

  int64_t context_width() const { return std::ssize(taps_) * spec_.width; }

  /// The prompt in its wrapping, cut to the context's tokens but not padded.
  std::vector<Token> tokenize(std::string_view prompt) const;
  /// Reads the weights unless it has, and lets go of their files.
  void load();
  /// [tokens, context_width]. The padding has rows too, since the transformer reads them.
  std::vector<float> encode(std::vector<Token> tokens);
  /// Covers the weights, their quantisation and the settings. The first call reads every weight.
  const std::string& identity();

 private:
  Device device_;
  std::vector<int> taps_;
  int tokens_;
  Warn warn_;
  std::filesystem::path text_cache_;
  Checkpoint checkpoint_;  ///< without the layers after the last tap
  ModelSpec spec_;
  std::string type_;
  QuantizeOptions quantize_;
  Tokenizer tokenizer_;
  Token padding_;
  std::optional<Network> network_;
  std::string identity_;
};

}  // namespace packdot::flux
