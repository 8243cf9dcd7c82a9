#include "form.h"

#include <algorithm>

#include "support.h"

namespace packdot::server {
namespace {

constexpr size_t kMostFormFields = 256;
constexpr size_t kLongestBoundary = 70;
constexpr size_t kMostFieldHeadBytes = 8 << 10;

/// The value after `; key=` in headers, without its quotes; or nothing.
std::string_view parameter_of(std::string_view headers, std::string_view key) {
  const std::string lower = lower_case(std::string(headers));
  for (size_t at = lower.find(';'); at != lower.npos; at = lower.find(';', at + 1)) {
    const size_t start = std::min(lower.find_first_not_of(" \t", at + 1), lower.size());
    if (!std::string_view(lower).substr(start).starts_with(fmt::format("{}=", key))) continue;
    const std::string_view value = headers.substr(start + key.size() + 1);
    return value.starts_with('"') ? value.substr(1, value.find('"', 1) - 1)
                                  : value.substr(0, value.find_first_of("; \r"));
  }
  return {};
}

}  // namespace

bool is_form(std::string_view content_type) {
  return lower_case(std::string(content_type)).starts_with("multipart/form-data");
}

std::vector<FormField> parse_form(std::string_view content_type, std::string_view body) {
  const std::string_view boundary = parameter_of(content_type, "boundary");
  check(!boundary.empty() && boundary.size() <= kLongestBoundary,
        "the form's Content-Type needs a boundary of 1 to {} characters", kLongestBoundary);
  const std::string delimiter = fmt::format("\r\n--{}", boundary);
  // Gives what comes before `mark`, and leaves what follows it.
  const auto until = [&body](std::string_view mark) {
    const size_t at = body.find(mark);
    check(at != body.npos, "the form ends before its last boundary");
    return std::exchange(body, body.substr(at + mark.size())).substr(0, at);
  };
  until(std::string_view(delimiter).substr(2));
  std::vector<FormField> fields;
  while (!body.starts_with("--")) {
    check(fields.size() < kMostFormFields, "the form has more than {} fields", kMostFormFields);
    const std::string_view name =
        parameter_of(until("\r\n\r\n").substr(0, kMostFieldHeadBytes), "name");
    check(!name.empty(), "a field of the form has no name");
    fields.push_back({name, until(delimiter)});
  }
  return fields;
}

}  // namespace packdot::server
