// The file of a policy.
#include "packdot/kv_policy.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/json_fields.h"
#include "core/names.h"
#include "io/input_file.h"
#include "io/json_file.h"
#include "io/output_file.h"

namespace packdot {
namespace {

constexpr const char* kPolicyMark = "packdot_kv_policy";
constexpr int kPolicyVersion = 1;

void refuse_unread(const Fields& fields) {
  const std::vector<std::string> others = fields.unread();
  check(others.empty(), "{} is no field of a policy", fmt::join(others, ", "));
}

/// A side that is not named stays as it is.
void read_sides(const Fields& fields, PageFormat& keys, PageFormat& values) {
  if (fields.find("keys")) keys = parse_page_format(fields.text("keys"));
  if (fields.find("values")) values = parse_page_format(fields.text("values"));
  check(holds_values(values), "values cannot be {}, which holds only keys", name_of(values));
}

KvOptions policy_of(const nlohmann::json& json) {
  const Fields fields(json);
  check(fields.find(kPolicyMark) != nullptr, "this is no KV policy: it has no {}", kPolicyMark);
  const int64_t version = fields.count(kPolicyMark);
  check(version == kPolicyVersion, "a policy of version {} needs a newer packdot", version);
  KvOptions options = {.window = static_cast<int>(fields.count("window", 0, 0)),
                       .sink = static_cast<int>(fields.count("sink", 0, 0))};
  read_sides(fields, options.keys, options.values);
  const nlohmann::json none = nlohmann::json::array();
  const nlohmann::json& entries = fields.find("layers") ? fields.list("layers") : none;
  refuse_unread(fields);
  // A head's entry starts from its layer's, wherever that stands.
  for (const bool heads : {false, true}) {
    for (const nlohmann::json& entry : entries) {
      const Fields own(entry);
      if ((own.find("kv_head") != nullptr) != heads) continue;
      LayerFormats formats = formats_of(options, static_cast<int>(own.count("layer", {}, 0)));
      if (heads) formats.kv_head = static_cast<int>(own.count("kv_head", {}, 0));
      read_sides(own, formats.keys, formats.values);
      refuse_unread(own);
      options.layers.push_back(formats);
    }
  }
  return options;
}

std::string sides_of(const PageFormat& keys, const PageFormat& values) {
  return fmt::format(R"("keys": "{}", "values": "{}")", name_of(keys), name_of(values));
}

}  // namespace

KvOptions open_kv_options(std::string_view name) {
  if (!lower_case(name).ends_with(".json")) return kv_preset(name);
  const nlohmann::json json = read_json_file(name);
  return about(name, [&] { return policy_of(json); });
}

void write_kv_policy(const std::filesystem::path& path, const KvOptions& options) {
  // An entry a line, for people to read and change.
  std::vector<std::string> entries;
  for (const auto& [layer, keys, values, kv_head] : options.layers) {
    entries.push_back(fmt::format("\n    {{\"layer\": {}, {}{}}}", layer,
                                  kv_head ? fmt::format("\"kv_head\": {}, ", *kv_head) : "",
                                  sides_of(keys, values)));
  }
  const std::string text = fmt::format(
      "{{\n  \"{}\": {},\n  {},\n  \"window\": {}, \"sink\": {},\n  \"layers\": [{}\n  ]\n}}\n",
      kPolicyMark, kPolicyVersion, sides_of(options.keys, options.values), options.window,
      options.sink, fmt::join(entries, ","));
  OutputFile file(path);
  file.write(std::as_bytes(std::span(text)));
  file.commit();
}

}  // namespace packdot
