#pragma once

#include <filesystem>
#include <functional>
#include <string_view>

#include "packdot/checkpoint.h"

namespace packdot::hub {

struct Request {
  Progress progress;
  bool model_card = false;  ///< fetches a folder's README too, for its licence
  /// Sees the header of each GGUF file as soon as that has arrived, and throws to refuse the file.
  /// The tensors have no data.
  std::function<void(const Checkpoint& header)> check_header;
  /// Called with the result, also for a local path. If it throws, an older revision is tried.
  std::function<void(const std::filesystem::path&)> open;
};

/// locate_model, with those checks.
std::filesystem::path locate(std::string_view name, const Request& request);
/// The same for a language model's adapter. The request must `open` it.
std::filesystem::path locate_adapter(std::string_view name, const Request& request);

}  // namespace packdot::hub
