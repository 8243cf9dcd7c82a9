#include "families/family.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/check.h"
#include "families/rotation.h"

namespace packdot {
namespace {

const Family& find_family(std::string_view name, std::string_view Family::*field) {
  std::vector<std::string_view> known;
  for (const Family& family : families()) {
    if (field == &Family::architecture && family.describe == nullptr) continue;
    if (family.*field == name) return family;
    known.push_back(family.*field);
  }
  fail("the architecture {:.100} is not supported, only {}", name, fmt::join(known, ", "));
}

}  // namespace

const Family& family_of_architecture(std::string_view name) {
  return find_family(name, &Family::architecture);
}

const Family& family_of_model_type(std::string_view name) {
  const auto alone = std::ranges::find(families(), name, &Family::text_model_type);
  return alone != families().end() && !name.empty() ? *alone
                                                    : find_family(name, &Family::model_type);
}

ModelSpec spec_of(const Metadata& metadata) {
  const std::string type = metadata.text("general.type").value_or("model");
  check(type == "model", "this file is no model: its general.type is {:.100}", type);
  const std::optional<std::string> name = metadata.text("general.architecture");
  check(name.has_value(), "the model's metadata has no general.architecture");
  const Family& family = family_of_architecture(*name);
  SpecReader reader(metadata, *name);
  family.describe(reader);
  check_context(reader.spec, reader.spec.trained_context);
  reader.keys.expect_no_others();
  reader.spec.rotation = rotation_of(metadata);
  return std::move(reader.spec);
}

void check_context(const ModelSpec& spec, int context) {
  check(spec.unplaced_window == 0 || context <= spec.unplaced_window,
        "{}.attention.sliding_window is {}, below the context of {}, but the file does not say "
        "which layers have the window: run or convert the model's folder, which tells",
        spec.architecture, spec.unplaced_window, context);
}

}  // namespace packdot
