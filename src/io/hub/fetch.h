#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "io/hub/locate.h"
#include "io/hub/repository.h"
#include "io/safetensors.h"
#include "packdot/image_parts.h"

namespace packdot::hub {

/// Picks the files of a repository that a caller needs. Settings come before weights, so that an
/// unsupported model is refused early, and a snapshot that has the weights has the rest.
class Fetcher {
 public:
  /// `type` is what follows the colon of a hub name.
  Fetcher(Repository& repository, std::string_view type, const Request& request)
      : repository_(repository), type_(type), request_(request) {}

  /// Each gives the path to open.
  std::filesystem::path model();
  std::filesystem::path metadata();
  std::filesystem::path adapter();
  /// All from the one revision. What is no pipeline is taken for the first part.
  std::filesystem::path image_parts(std::span<const ImagePart> parts);

 private:
  bool is_pipeline() const;
  bool has_weights(const SafetensorsNames& names) const;
  void fetch_if_listed(const std::string& file);
  /// In these three, `folder` is empty or ends in a slash.
  void fetch_tokenizer(const std::string& folder);
  void fetch_adapter(const std::string& folder);
  void fetch_weights(const std::string& folder, const SafetensorsNames& names);
  void fetch_settings();
  void fetch_pipeline(std::span<const ImagePart> parts);
  std::filesystem::path fetch_gguf();

  Repository& repository_;
  std::string type_;
  const Request& request_;
};

}  // namespace packdot::hub
