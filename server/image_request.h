// The fields of /v1/images/generations and /v1/images/edits.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "call.h"
#include "packdot/image_pipeline.h"

namespace packdot::server {

struct ImageRequest {
  std::string prompt;
  std::string negative_prompt;
  Edit edit;
  DenoiseOptions options;
  int count = 1;  ///< each picture has the next seed
  bool as_url = false;
};

/// A form, as the JSON request that would say the same.
struct ImageForm {
  std::string json;
  std::vector<std::string_view> files;  ///< which lie in the body
};

ImageForm read_image_form(std::string_view content_type, std::string_view body);
/// Refuses all that the model would, so that no bad request waits in the queue.
ImageRequest read_image_request(const Json& body, std::span<const std::string_view> files,
                                bool edits, const DenoiserConfig& config);
Value image_response(const ImageRequest& request, std::span<const Picture> pictures);

}  // namespace packdot::server
