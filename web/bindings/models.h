// The model that a worker holds.
#pragma once

#include <memory>
#include <string_view>

#include "packdot/json.h"

namespace packdot::web {

/// Loading and each call send a "result", or throw.
class Model {
 public:
  virtual ~Model() = default;
  virtual void call(std::string_view method, const Json& request) = 0;
};

inline int count_of(const Json& value, int fallback, int least = 1) {
  return value ? static_cast<int>(value.integer(least)) : fallback;
}

std::unique_ptr<Model> load_chat(const Json& request);
std::unique_ptr<Model> load_images(const Json& request);

}  // namespace packdot::web
