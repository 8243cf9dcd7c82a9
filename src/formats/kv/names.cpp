// A format's name is a stem, such as "affine4" or its alias "M0/4", and then options after colons.
#include <algorithm>
#include <array>
#include <charconv>
#include <optional>

#include "core/check.h"
#include "core/names.h"
#include "formats/kv/layout.h"

namespace packdot {
namespace {

using enum PageMode;

struct Stem {
  std::string_view name;
  std::string_view alias;
  PageFormat format;
};

/// Of the stems for one format, the first is its name.
constexpr std::array<Stem, 16> kStems = {{
    {"f16", "m3", {}},
    {"f32", "m3/f32", {.escape = EscapeType::F32}},
    {"int8", "m3/int8", {.escape = EscapeType::Int8}},
    {"affine8", "m0/8", {Affine, 8}},
    {"affine4", "m0/4", {Affine, 4}},
    {"affine3", "m0/3", {Affine, 3}},
    {"affine2", "m0/2", {Affine, 2}},
    {"lut4", "m1/4", {Lut, 4}},
    {"lut3", "m1/3", {Lut, 3}},
    {"lut2", "m1/2", {Lut, 2}},
    {"turbo3", "t3", {Turbo3, 3}},
    {"sketch", "m2", {Sketch}},
    {"project", "m4", {Project}},
    {"affine", "m0", {Affine, 4}},
    {"lut", "m1", {Lut, 4}},
    {"escape", "m3/f16", {}},
}};

struct Count {
  char letter;
  int PageFormat::*field;
};
constexpr std::array<Count, 3> kCounts = {
    {{'g', &PageFormat::group}, {'r', &PageFormat::rank}, {'s', &PageFormat::segments}}};

constexpr std::array<std::string_view, 4> kBases = {"hadamard", "dct", "svd", "svd-shared"};

std::optional<int> number(std::string_view text) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value)
                                                                  : std::nullopt;
}

/// Returns false unless the format's mode has this option.
bool apply(std::string_view option, PageFormat& format) {
  const PageMode mode = format.mode;
  if (const auto basis = std::ranges::find(kBases, option); basis != kBases.end()) {
    format.basis = static_cast<ProjectBasis>(basis - kBases.begin());
    return mode == Project;
  }
  if (option == "symmetric" || option == "per-channel") {
    (option == "symmetric" ? format.symmetric : format.per_channel) = true;
    return mode == Affine;
  }
  if (option == "token-major") {
    format.order = PayloadOrder::TokenMajor;
    return mode != Escape && holds_values(format);
  }
  const auto count = std::ranges::find(kCounts, option.empty() ? ' ' : option[0], &Count::letter);
  const auto value = count == kCounts.end() ? std::nullopt : number(option.substr(1));
  if (!value) return false;
  format.*count->field = *value;
  if (count->letter == 'r') return !holds_values(format);
  return count->letter == 'g' ? mode != Escape : mode == Lut || mode == Sketch;
}

/// Checks the format, and resets what its mode ignores.
PageFormat canonical(const PageFormat& format) {
  PageFormat result = kv::PageLayout({format, kv::kMostPageTokens, PageFormat().group}).format;
  result.rank = holds_values(format) ? result.rank : format.rank;
  return result;
}

}  // namespace

PageFormat parse_page_format(std::string_view name) {
  std::string lower = lower_case(name);
  std::ranges::replace(lower, '_', '-');
  std::string_view rest = lower;
  const auto next = [&] {
    const std::string_view word = rest.substr(0, rest.find(':'));
    rest.remove_prefix(std::min(word.size() + 1, rest.size()));
    return word;
  };
  const std::string_view first = next();
  const auto stem = std::ranges::find_if(
      kStems, [&](const Stem& each) { return each.name == first || each.alias == first; });
  check(stem != kStems.end(),
        "unknown page format '{}'; the formats are f16, f32, int8, affine8, affine4, affine3, "
        "affine2, lut4, lut3, lut2, turbo3, sketch and project",
        name);
  PageFormat format = stem->format;
  while (!rest.empty()) {
    const std::string_view option = next();
    check(apply(option, format), "the page format {} has no option '{}'", stem->name, option);
  }
  return canonical(format);
}

std::string name_of(const PageFormat& given) {
  const PageFormat format = canonical(given);
  const Stem& stem = *std::ranges::find_if(kStems, [&](const Stem& each) {
    return each.format.mode == format.mode && each.format.bits == format.bits &&
           each.format.escape == format.escape;
  });
  std::string name(stem.name);
  if (format.basis != stem.format.basis) {
    name += fmt::format(":{}", kBases.at(static_cast<size_t>(format.basis)));
  }
  for (const auto& [letter, field] : kCounts) {
    if (format.*field != stem.format.*field) name += fmt::format(":{}{}", letter, format.*field);
  }
  if (format.symmetric) name += ":symmetric";
  if (format.per_channel) name += ":per-channel";
  if (format.order == PayloadOrder::TokenMajor) name += ":token-major";
  return name;
}

}  // namespace packdot
