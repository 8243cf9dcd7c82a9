#include "backends/webgpu/preprocessor.h"

#include <algorithm>
#include <cctype>
#include <set>
#include <vector>

#include "core/check.h"

namespace packdot::webgpu {
namespace {

/// Removes and returns what comes before `separator`, and removes that too.
std::string_view take(std::string_view& text, std::string_view separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), head.size() + separator.size()));
  return head;
}

class Preprocessor {
 public:
  Preprocessor(const Definitions& definitions, std::span<const ShaderFile> files)
      : definitions_(definitions), files_(files) {}

  /// The lines that the directives select, without comments.
  std::string selected(std::string_view name) {
    const auto file = std::ranges::find(files_, name, &ShaderFile::name);
    check(file != files_.end(), "there is no shader {}", name);
    if (!included_.insert(file->name).second) return {};

    enum class Branch : uint8_t { Sought, Open, Done };
    std::vector<Branch> branches = {Branch::Open};
    std::string result;
    for (std::string_view text = file->text; !text.empty();) {
      std::string_view line = take(text, "\n");
      line = take(line, "//");
      const std::string_view directive = line.starts_with('#') ? take(line, " ") : "";
      const bool open = branches.back() == Branch::Open;
      if (directive == "#if") {
        branches.push_back(!open ? Branch::Done : holds(line) ? Branch::Open : Branch::Sought);
      } else if (directive == "#elif" || directive == "#else") {
        if (open) branches.back() = Branch::Done;
        if (branches.back() == Branch::Sought && (directive == "#else" || holds(line))) {
          branches.back() = Branch::Open;
        }
      } else if (directive == "#endif") {
        check(branches.size() > 1, "{} has an #endif too many", name);
        branches.pop_back();
      } else if (directive == "#include") {
        if (open) result += selected(line.substr(1, line.size() - 2));
      } else if (open) {
        check(directive.empty(), "{} has the unknown directive {}", name, directive);
        result.append(line) += '\n';
      }
    }
    check(branches.size() == 1, "{} lacks an #endif", name);
    return result;
  }

  std::string unrolled(std::string_view text) const {
    std::string result(take(text, "unroll "));
    while (!text.empty()) {
      const std::string_view counter = take(text, " < ");
      const int64_t count = number(take(text, " {"));
      size_t end = 0;
      for (int depth = 1; depth > 0; ++end) {
        check(end < text.size(), "a loop to unroll lacks its closing brace");
        depth += text[end] == '{' ? 1 : text[end] == '}' ? -1 : 0;
      }
      const std::string body = unrolled(text.substr(0, end));
      for (int64_t i = 0; i < count; ++i) {
        result += fmt::format("{{ let {} = {}u;{}", counter, i, body);
      }
      text.remove_prefix(end);
      result += take(text, "unroll ");
    }
    return result;
  }

 private:
  const Definition& defined(std::string_view name) const {
    const auto found = definitions_.find(name);
    check(found != definitions_.end(), "a shader uses {}, which is not defined", name);
    return found->second;
  }

  int64_t number(std::string_view text) const {
    const bool literal = std::isdigit(static_cast<unsigned char>(text.front())) != 0;
    return literal ? std::stoi(std::string(text)) : std::get<int64_t>(defined(text));
  }

  bool holds(std::string_view condition) const {
    if (condition.starts_with('!')) return !holds(condition.substr(1));
    const Definition& value = defined(take(condition, " "));
    if (condition.empty()) return value != Definition(false) && value != Definition(int64_t{0});
    const bool equal = take(condition, " ") == "==";
    return (std::get<std::string_view>(value) == condition) == equal;
  }

  const Definitions& definitions_;
  std::span<const ShaderFile> files_;
  std::set<std::string_view> included_;
};

}  // namespace

std::string preprocess(std::string_view file, const Definitions& definitions,
                       std::string_view instance, std::span<const ShaderFile> files) {
  std::string text;
  for (const auto& [name, value] : definitions) {
    if (const auto* number = std::get_if<int64_t>(&value)) {
      text += fmt::format("const {}{} = {}u;\n", instance.empty() ? "" : "$_", name, *number);
    }
  }
  Preprocessor preprocessor(definitions, files);
  text += preprocessor.unrolled(preprocessor.selected(file));

  std::string_view rest = text;
  std::string result(take(rest, "$"));
  while (!rest.empty()) result.append(instance).append(take(rest, "$"));
  return result;
}

std::string key_of(const Definitions& definitions) {
  std::string key;
  for (const auto& [name, definition] : definitions) {
    key += name;
    key += std::visit([](const auto& value) { return fmt::format("={} ", value); }, definition);
  }
  return key;
}

}  // namespace packdot::webgpu
