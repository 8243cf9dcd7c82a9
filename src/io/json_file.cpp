#include "io/json_file.h"

#include <nlohmann/json.hpp>

#include "core/check.h"
#include "io/input_file.h"

namespace packdot {
namespace {

constexpr size_t kMostBytes = size_t{128} << 20;
constexpr int kMostDepth = 64;

/// The parser does not recurse, but copying, comparing and printing its result do.
bool nests_too_deeply(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size() && depth <= kMostDepth; ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') in_string = !in_string;
    if (!in_string && (c == '[' || c == '{')) ++depth;
    if (!in_string && (c == ']' || c == '}')) --depth;
  }
  return depth > kMostDepth;
}

}  // namespace

nlohmann::json parse_json(std::string_view text, std::string_view source) {
  check(text.size() <= kMostBytes, "{} has more than {} MiB of JSON", source, kMostBytes >> 20);
  check(!nests_too_deeply(text), "{} nests deeper than {} levels", source, kMostDepth);
  try {
    return nlohmann::json::parse(text);
  } catch (const nlohmann::json::parse_error& error) {
    check(error.byte <= text.size(), "{} is truncated: its JSON ends too soon", source);
    fail("{} is not valid JSON: see byte {}", source, error.byte);
  } catch (const nlohmann::json::out_of_range&) {
    fail("{} holds a number that is out of range", source);
  }
}

nlohmann::json read_json_file(const std::filesystem::path& path) {
  nlohmann::json value = parse_json(as_text(open_input(path).read().bytes), path.string());
  check(value.is_object(), "{} does not hold a JSON object", path.string());
  return value;
}

}  // namespace packdot
