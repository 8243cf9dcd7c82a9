#include "packdot/json_object.h"

#include "core/json_fields.h"
#include "io/json_file.h"

namespace packdot {

struct JsonObject::State {
  std::shared_ptr<const nlohmann::json> document;  ///< which `fields` is a view of
  Fields fields;
};

JsonObject::JsonObject(std::string_view json, std::string_view source) {
  const auto document = std::make_shared<const nlohmann::json>(parse_json(json, source));
  check(document->is_object(), "{} does not hold a JSON object", source);
  state_ = std::make_shared<const State>(State{document, Fields(*document)});
}

bool JsonObject::has(const char* key) const { return state_->fields.find(key) != nullptr; }

bool JsonObject::flag(const char* key, bool fallback) const {
  return state_->fields.flag(key, fallback);
}

double JsonObject::number(const char* key) const { return state_->fields.number(key); }

int JsonObject::count(const char* key, std::optional<int> fallback, int least) const {
  return static_cast<int>(state_->fields.count(key, fallback, least));
}

std::string JsonObject::text(const char* key, const std::optional<std::string>& fallback) const {
  return state_->fields.text(key, fallback);
}

std::vector<std::string> JsonObject::texts(const char* key) const {
  const nlohmann::json* field = state_->fields.find(key);
  if (field == nullptr) fail("{} is missing", key);
  std::vector<std::string> strings;
  for (const nlohmann::json& each : *field) {  // a lone string iterates as itself
    check(each.is_string() && !field->is_object(), "{} must be a string or a list of them", key);
    strings.push_back(each);
  }
  return strings;
}

JsonObject JsonObject::object(const char* key) const {
  return JsonObject(
      std::make_shared<const State>(State{state_->document, state_->fields.object(key)}));
}

std::string JsonObject::list(const char* key) const { return state_->fields.list(key).dump(); }

}  // namespace packdot
