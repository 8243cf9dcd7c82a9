#include "io/json_file.h"

#include <functional>
#include <nlohmann/json.hpp>
#include <string>

#include "core/check.h"
#include "io/input_file.h"

namespace packdot {
namespace {

/// The parser does not recurse, but copying, comparing and printing its result do.
constexpr int kMostDepth = 64;

/// The length of the NaN, Infinity or -Infinity with which `text` begins, or 0.
size_t non_number_at(std::string_view text) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (text.starts_with(word)) return word.size();
  }
  return 0;
}

/// Refuses all that it can without building anything, and shows each NaN or Infinity to `found`.
void skim(std::string_view text, std::string_view source, const JsonLimits& limits,
          const std::function<void(std::string_view)>& found) {
  check(text.size() <= limits.bytes, "{} has more than {} MiB of JSON", source, limits.bytes >> 20);
  int depth = 0;
  size_t values = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\';
    } else if (c == '[' || c == '{' || c == ',') {
      depth += c != ',';
      check(depth <= kMostDepth, "{} nests deeper than {} levels", source, kMostDepth);
      check(++values <= limits.values, "{} has more than {} values", source, limits.values);
    } else if (c == ']' || c == '}') {
      --depth;
    } else if (c == 'N' || c == 'I' || c == '-') {
      if (const size_t size = non_number_at(text.substr(i))) {
        found(text.substr(i, size));
        i += size - 1;
      }
    }
  }
  // A small file is left to the parser, which can tell a mistake from a cut.
  check(depth <= 0 || text.size() < (1 << 20), "{} is truncated: its JSON ends too soon", source);
}

}  // namespace

void check_json_limits(std::string_view text, std::string_view source) {
  skim(text, source, {}, [](std::string_view) {});
}

nlohmann::json parse_json(std::string_view text, std::string_view source,
                          const JsonLimits& limits) {
  bool plain = true;
  skim(text, source, limits, [&](std::string_view) { plain = false; });
  std::string quoted;
  if (!plain) {
    const char* done = text.data();
    skim(text, source, limits, [&](std::string_view word) {
      quoted.append(done, word.data()).append(1, '"').append(word).append(1, '"');
      done = word.data() + word.size();
    });
    text = quoted.append(done, text.data() + text.size());
  }
  try {
    return nlohmann::json::parse(text);
  } catch (const nlohmann::json::parse_error& error) {
    check(error.byte <= text.size(), "{} is truncated: its JSON ends too soon", source);
    fail("{} is not valid JSON: see byte {}", source, error.byte);
  } catch (const nlohmann::json::out_of_range&) {
    fail("{} holds a number that is out of range", source);
  }
}

nlohmann::json read_json_file(const std::filesystem::path& path, const JsonLimits& limits) {
  nlohmann::json value = parse_json(as_text(open_input(path).read().bytes), path.string(), limits);
  check(value.is_object(), "{} does not hold a JSON object", path.string());
  return value;
}

}  // namespace packdot
