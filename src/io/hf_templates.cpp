#include <algorithm>
#include <cctype>
#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "io/hf_extras.h"
#include "io/input_file.h"
#include "io/json_file.h"
#include "io/tokenizer_keys.h"

namespace packdot {
namespace {

namespace fs = std::filesystem;

using Templates = std::map<std::string, std::string>;

std::string read_template(const fs::path& path) {
  const FileBytes file = open_input(path).read();
  const std::string_view source = without_mark(as_text(file.bytes));
  check(source.size() <= JsonLimits().bytes, "{} is larger than {} MiB", path.string(),
        JsonLimits().bytes >> 20);
  return std::string(source);
}

Templates templates_in_files(const fs::path& folder) {
  Templates templates;
  if (const fs::path path = folder / "chat_template.jinja"; is_present(path)) {
    templates["default"] = read_template(path);
  }
  std::error_code absent;
  for (const fs::path& path : fs::directory_iterator(folder / kTemplateFolder, absent)) {
    if (path.extension() == ".jinja") templates.emplace(path.stem().string(), read_template(path));
  }
  return templates;
}

/// Its "chat_template" is one template, or a list of named ones.
Templates templates_in(const nlohmann::json& config) {
  Templates templates;
  for (const nlohmann::json& entry : config.value("chat_template", nlohmann::json())) {
    if (entry.is_string()) {
      templates["default"] = entry;
    } else {
      templates[entry.at("name")] = entry.at("template");
    }
  }
  return templates;
}

}  // namespace

void import_chat_templates(const fs::path& folder, const nlohmann::json& config,
                           Metadata& metadata) {
  Templates templates = templates_in_files(folder);
  if (!templates.contains("default")) {
    const fs::path own = folder / "chat_template.json";
    templates.merge(templates_in(is_present(own) ? read_json_file(own) : config));
  }
  std::vector<std::string> names;
  for (const auto& [given, source] : templates) {
    if (given == "default") {
      metadata.set(tokenizer_keys::kChatTemplate, source);
      continue;
    }
    std::string& name = names.emplace_back(given);
    std::ranges::replace_if(
        name, [](unsigned char c) { return c > 0x7F || std::isalnum(c) == 0; }, '_');
    metadata.set(fmt::format("{}.{}", tokenizer_keys::kChatTemplate, name), source);
  }
  if (!names.empty()) metadata.set(tokenizer_keys::kTemplateNames, std::move(names));
}

}  // namespace packdot
