#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "access.h"
#include "http.h"
#include "packdot/engine.h"
#include "packdot/image_pipeline.h"

namespace packdot::server {

struct ApiOptions {
  std::string model;        ///< the name in responses
  bool only_model = false;  ///< refuses requests that name another
  /// The engine's, which requests name in place of the model. With any, each must name one of all.
  std::vector<std::string> adapters;
  Access access;
  std::optional<bool> thinking;  ///< for requests that do not say
  bool ignore_model_sampling = false;
};

/// OpenAI's and Anthropic's APIs, the metrics and the chat page. The engine must outlive it.
std::unique_ptr<Handler> make_api(Engine& engine, const ApiOptions& options);
/// OpenAI's API for images, where `queue` requests may wait. The pipeline must outlive it.
std::unique_ptr<Handler> make_api(ImagePipeline& pipeline, ApiOptions options, int queue);

}  // namespace packdot::server
