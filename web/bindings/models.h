// The model that a worker holds.
#pragma once

#include <memory>
#include <string_view>

#include "packdot/json_object.h"

namespace packdot::web {

/// Loading and each call send a "result", or throw.
class Model {
 public:
  virtual ~Model() = default;
  virtual void call(std::string_view method, const JsonObject& request) = 0;
};

std::unique_ptr<Model> load_chat(const JsonObject& request);
std::unique_ptr<Model> load_images(const JsonObject& request);

}  // namespace packdot::web
