// The model that a worker holds.
#pragma once

#include <memory>
#include <string_view>

#include "core/json_fields.h"

namespace packdot::web {

/// Loading and each call send a "result", or throw.
class Model {
 public:
  virtual ~Model() = default;
  virtual void call(std::string_view method, const Fields& request) = 0;
};

std::unique_ptr<Model> load_chat(const Fields& request);
std::unique_ptr<Model> load_images(const Fields& request);

}  // namespace packdot::web
