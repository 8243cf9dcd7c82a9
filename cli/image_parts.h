#pragma once

#include <string>

#include "options.h"
#include "packdot/open_model.h"

namespace packdot::cli {

/// The files that go with an image model's transformer, for `image` and `serve`.
struct PartArguments {
  explicit PartArguments(Arguments& arguments);
  PartArguments(const PartArguments&) = delete;
  PartArguments& operator=(const PartArguments&) = delete;

  OpenImageOptions options(const LoraArguments& lora, const std::string& tokenizer,
                           int threads) const;

  std::string vae;
  std::string text_encoder;
};

}  // namespace packdot::cli
