#include "io/hub/gguf_choice.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <vector>

#include "core/check.h"
#include "core/names.h"
#include "io/gguf_split.h"

namespace packdot::hub {
namespace {

/// In lower case.
std::vector<std::string> words_of(std::string_view file) {
  std::vector<std::string> words(1);
  for (const char c : lower_case(file)) {
    if (std::isalnum(static_cast<unsigned char>(c)) != 0) {
      words.back() += c;
    } else {
      words.emplace_back();
    }
  }
  return words;
}

/// Such as the "q4" of Q4_K_M, "iq2" and "bf16".
bool starts_a_type(std::string_view word) {
  const size_t digit = word.find_first_of("0123456789");
  constexpr auto kLetters = std::to_array<std::string_view>(
      {"q", "iq", "tq", "pq", "ptq", "f", "bf", "fp", "mxfp", "nvfp"});
  return digit != word.npos && std::ranges::count(kLetters, word.substr(0, digit)) > 0;
}

bool names_a_type(std::string_view file) {
  return std::ranges::any_of(words_of(file), starts_a_type);
}

/// Importance matrices, and the heads and small models that draft tokens for another.
bool names_a_helper(std::string_view word) {
  constexpr auto kWords =
      std::to_array<std::string_view>({"imatrix", "mtp", "draft", "drafter", "dflash", "eagle3"});
  return std::ranges::count(kWords, word) > 0;
}

/// A model may have a helper's word in its name too, as in m-MTP-Q4_K_M. So such a file is taken
/// for one only if it has a type, does not start with that word, and has no plainer neighbour.
std::vector<std::string> models_among(const std::set<std::string>& files) {
  std::vector<std::string> plain;
  std::vector<std::string> doubtful;
  for (const std::string& file : files) {
    const auto split = SplitName::parse(file);
    const std::string name = lower_case(file);
    if (!name.ends_with(".gguf") || name.find("mmproj") != name.npos || (split && split->index > 0))
      continue;
    const std::vector<std::string> words = words_of(file);
    if (std::ranges::none_of(words, names_a_helper)) {
      plain.push_back(file);
    } else if (names_a_type(file) && !names_a_helper(words[0]) &&
               !names_a_helper(words_of(file.substr(file.rfind('/') + 1))[0])) {
      // Quantised with an importance matrix, it is an ordinary model.
      (std::ranges::count(words, "imatrix") > 0 ? plain : doubtful).push_back(file);
    }
  }
  return plain.empty() ? doubtful : plain;
}

/// Whether `type` is a whole word in the file's name: Q6_K is not in m-Q6_K_L, nor F16 in m-BF16.
bool has_type(std::string_view file, std::string_view type) {
  const std::string name = fmt::format("/{}/", lower_case(file));
  const std::string word = lower_case(type);
  for (size_t at = name.find(word, 1); at != name.npos; at = name.find(word, at + 1)) {
    const auto one_of = [](std::string_view marks, char c) { return marks.find(c) != marks.npos; };
    if (one_of("/.-_", name[at - 1]) && one_of("/.-", name[at + word.size()])) return true;
  }
  return false;
}

}  // namespace

std::string choose_gguf(const std::set<std::string>& files, bool all, std::string_view type) {
  if (lower_case(type).ends_with(".gguf") && files.contains(std::string(type)))
    return std::string(type);
  const std::vector<std::string> models = models_among(files);
  check(!models.empty(), "there is no GGUF file, {}",
        type.empty() ? "nor safetensors weights with a config.json"
                     : "so leave out the colon and the type, and quantise with --type");
  if (type.empty() && models.size() == 1 && (all || !names_a_type(models[0]))) return models[0];
  const std::string_view wanted = type.empty() ? "Q4_K_M" : type;
  std::vector<std::string> matches = models;
  std::erase_if(matches, [&](const std::string& file) { return !has_type(file, wanted); });
  check(matches.size() == 1, "{} GGUF file has {} in its name; after the colon, name one of {}",
        matches.empty() ? "no" : "more than one", wanted,
        fmt::join(matches.empty() ? models : matches, ", "));
  return matches[0];
}

}  // namespace packdot::hub
