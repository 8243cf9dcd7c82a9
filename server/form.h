// Bodies of the type multipart/form-data (RFC 7578), in which clients upload files.
#pragma once

#include <string_view>
#include <vector>

namespace packdot::server {

/// Both lie in the body.
struct FormField {
  std::string_view name;
  std::string_view data;
};

bool is_form(std::string_view content_type);
std::vector<FormField> parse_form(std::string_view content_type, std::string_view body);

}  // namespace packdot::server
