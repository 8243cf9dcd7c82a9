#include <algorithm>
#include <map>
#include <string>

#include "io/hf_extras.h"
#include "io/hub_names.h"
#include "io/input_file.h"

namespace packdot {
namespace {

namespace fs = std::filesystem;

std::string_view unquoted(std::string_view text) {
  text = text.substr(0, text.find(" #"));
  const size_t first = std::min(text.find_first_not_of(" \t\r\"'[]"), text.size());
  return text.substr(first, text.find_last_not_of(" \t\r\"'[]") + 1 - first);
}

/// The top-level keys of the YAML between two lines of dashes. A list gives its first entry.
std::map<std::string, std::string> front_matter(const fs::path& path) {
  constexpr size_t kMostBytes = 1 << 16;
  std::map<std::string, std::string> fields;
  std::error_code absent;
  if (!fs::is_regular_file(path, absent)) return fields;
  const FileBytes file = FileRange(path).slice(0, kMostBytes).read();
  std::string_view text = without_mark(as_text(file.bytes));
  if (!text.starts_with("---")) return fields;
  text = text.substr(0, text.find("\n---"));
  std::string* open = nullptr;  // the value that a list's first entry would fill
  for (size_t at = text.find('\n'); at != text.npos; at = text.find('\n', at + 1)) {
    const std::string_view line = text.substr(at + 1, text.find('\n', at + 1) - at - 1);
    const size_t indent = line.find_first_not_of(' ');
    if (indent != line.npos && line[indent] == '-') {
      if (open != nullptr && open->empty()) *open = unquoted(line.substr(indent + 1));
    } else if (const size_t colon = line.find(':'); indent == 0 && colon != line.npos) {
      open = &(fields[std::string(line.substr(0, colon))] = unquoted(line.substr(colon + 1)));
    }
  }
  return fields;
}

/// NAME, for a snapshot in the hub's cache or a config that was loaded as OWNER/NAME.
std::string public_name(const fs::path& folder, std::string_view source_name) {
  std::error_code unreadable;
  const fs::path snapshots = fs::canonical(folder, unreadable).parent_path();
  const std::string repository = snapshots.parent_path().filename().string();
  if (snapshots.filename() == "snapshots" && repository.starts_with("models--")) {
    return repository.substr(repository.rfind("--") + 2);
  }
  const bool local =
      is_present(source_name) ||
      fs::absolute(folder, unreadable).string().find(source_name) != std::string::npos;
  return is_hub_id(source_name) && !local
             ? std::string(source_name.substr(source_name.find('/') + 1))
             : "";
}

}  // namespace

void import_model_card(const fs::path& folder, std::string_view source_name, Metadata& metadata) {
  std::map<std::string, std::string> card = front_matter(folder / kModelCard);
  const auto set = [&](const char* key, const std::string& value) {
    const bool is_path = value.starts_with('/') || value.starts_with('~') || value.starts_with('.');
    if (!value.empty() && !is_path) metadata.set(key, value);
  };
  set("general.name", public_name(folder, source_name));
  set("general.name", card["model_name"]);
  set("general.license", card["license"]);
  set("general.license.name", card["license_name"]);
  set("general.license.link", card["license_link"]);
}

}  // namespace packdot
