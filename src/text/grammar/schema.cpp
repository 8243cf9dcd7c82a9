#include "text/grammar/schema.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>
#include <span>
#include <vector>

#include "core/check.h"
#include "core/names.h"
#include "text/grammar/source.h"

namespace packdot {
namespace {

template <class... Names>
constexpr auto keywords(Names... names) {
  return std::array<std::string_view, sizeof...(names)>{names...};
}

constexpr auto kUnenforced =
    keywords("not", "if", "dependencies", "dependentRequired", "dependentSchemas", "uniqueItems",
             "contains", "$dynamicRef", "$recursiveRef");
/// xgrammar reads the first of these that it finds, and nothing beside it.
constexpr auto kExclusive = keywords("$ref", "anyOf", "oneOf", "allOf");
/// It reads these only beside a "type".
constexpr auto kOfAType =
    keywords("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
             "minLength", "maxLength", "pattern", "minItems", "maxItems", "required",
             "minProperties", "maxProperties", "patternProperties", "propertyNames");
constexpr auto kOfAShape =
    keywords("type", "enum", "const", "properties", "additionalProperties", "items", "prefixItems");

constexpr auto kHoldOne =
    keywords("items", "additionalProperties", "unevaluatedItems", "unevaluatedProperties");
constexpr auto kHoldLists = keywords("anyOf", "oneOf", "allOf", "prefixItems");
constexpr auto kHoldMaps = keywords("properties", "patternProperties", "$defs", "definitions");

bool among(const auto& names, std::string_view key) { return std::ranges::count(names, key) > 0; }

/// xgrammar's time grows much faster than either number.
void check_size(const Json& schema) {
  constexpr size_t kMostDefinitions = 512;
  constexpr size_t kMostCountedProperties = 64;
  for (const char* key : {"$defs", "definitions"})
    check(schema[key].fields().size() <= kMostDefinitions, "the schema has more than {} {}",
          kMostDefinitions, key);
  check(!(schema["minProperties"] || schema["maxProperties"]) ||
            schema["properties"].fields().size() <= kMostCountedProperties,
        "minProperties and maxProperties cannot be enforced on more than {} properties",
        kMostCountedProperties);
}

/// What lies elsewhere has not been checked.
void check_reference(const Json& reference) {
  const std::string target = reference.text();
  const std::string_view path = std::string_view(target).substr(target.starts_with("#/") ? 2 : 0);
  const std::string_view first = path.substr(0, path.find('/'));
  if (target == "#" || among(kHoldOne, first) || among(kHoldLists, first) ||
      among(kHoldMaps, first))
    return;
  fail("{} cannot be enforced: it must lead to a part of the same schema", reference.path());
}

void check_keywords(const Json& schema) {
  const auto present = [&](std::string_view key) { return static_cast<bool>(schema[key]); };
  const std::span<const std::string_view> exclusives = kExclusive;
  const auto exclusive = std::ranges::find_if(exclusives, present);
  const bool typed = std::ranges::any_of(kOfAShape, present);
  if (schema["pattern"]) check_source(schema["pattern"].text(), "a pattern", false);
  for (const auto& [pattern, value] : schema["patternProperties"].fields())
    check_source(pattern, "a pattern", false);
  for (const auto& [key, value] : schema.fields()) {
    if (among(kUnenforced, key) && (key != "uniqueItems" || value.as<bool>()))
      fail("the schema's keyword {} cannot be enforced", value.path());
    const bool constrains = among(kOfAType, key) || among(kOfAShape, key) || among(kExclusive, key);
    if (exclusive != exclusives.end() && constrains && key != *exclusive)
      fail("the schema's keyword {} cannot be enforced beside {}", value.path(), *exclusive);
    if (among(kOfAType, key) && !typed) fail("the schema's keyword {} needs a type", value.path());
  }
}

std::string field_of(std::string_view key, std::string_view value) {
  return fmt::format("{}: {}", Json::quote(key), value);
}

std::string object_of(const std::vector<std::string>& fields) {
  return fmt::format("{{{}}}", fmt::join(fields, ", "));
}

/// A required property that has no schema of its own gets one, or it would be left out.
std::string map_of(const Json& schemas, bool sorted, const std::vector<Json>& required = {},
                   bool open = true) {
  std::vector<std::string> fields;
  std::set<std::string> names;
  for (const auto& [name, schema] : schemas.fields()) {
    if (names.insert(name).second)
      fields.push_back(field_of(name, enforceable_schema(schema, sorted)));
  }
  for (const Json& name : required) {
    if (!names.insert(name.text()).second) continue;
    if (!open) fail("{} is not among the properties", name.path());
    fields.push_back(field_of(name.text(), "{}"));
  }
  if (sorted) {
    std::ranges::stable_sort(fields, {}, [](const std::string& field) {
      return lower_case(field.substr(0, field.find("\": ")));
    });
  }
  return object_of(fields);
}

}  // namespace

std::string enforceable_schema(const Json& schema, bool sorted) {
  if (schema.is(Json::Kind::Flag)) return schema.dump();
  if (!schema.is(Json::Kind::Object)) fail("{} must be a schema", schema.path());
  check_size(schema);
  check_keywords(schema);
  if (schema["$ref"]) check_reference(schema["$ref"]);
  std::vector<std::string> fields;
  for (const auto& [key, value] : schema.fields()) {
    if (key == "properties") continue;
    if (key == "propertyNames" && value.is(Json::Kind::Object) && value["pattern"])
      check_source(value["pattern"].text(), "a pattern", false);
    if (among(kHoldOne, key)) {
      fields.push_back(field_of(key, enforceable_schema(value, sorted)));
    } else if (among(kHoldMaps, key)) {
      fields.push_back(field_of(key, map_of(value, sorted)));
    } else if (among(kHoldLists, key)) {
      std::vector<std::string> parts;
      for (const Json& part : value.items()) parts.push_back(enforceable_schema(part, sorted));
      fields.push_back(field_of(key, fmt::format("[{}]", fmt::join(parts, ", "))));
    } else {
      fields.push_back(field_of(key, value.dump()));
    }
  }
  // xgrammar allows only the fields and items that are listed, which would leave these empty.
  if (schema["properties"] || schema["required"]) {
    const Json others = schema["additionalProperties"];
    fields.push_back(
        field_of("properties", map_of(schema["properties"], sorted, schema["required"].items(),
                                      !others || others.dump() == "true")));
  } else if (schema["type"].dump().find("object") != std::string::npos &&
             !schema["additionalProperties"] && !schema["patternProperties"] &&
             !schema["unevaluatedProperties"]) {
    fields.push_back(field_of("additionalProperties", "true"));
  }
  if (schema["type"].dump().find("array") != std::string::npos && !schema["items"] &&
      !schema["prefixItems"] && !schema["unevaluatedItems"]) {
    fields.push_back(field_of("items", "{}"));
  }
  return object_of(fields);
}

}  // namespace packdot
