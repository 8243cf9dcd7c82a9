#pragma once

#include <boost/beast/core/detail/base64.hpp>
#include <span>
#include <string>

#include "support.h"

namespace packdot::server {

inline std::string to_base64(std::span<const std::byte> bytes) {
  namespace base64 = boost::beast::detail::base64;
  std::string text(base64::encoded_size(bytes.size()), '\0');
  base64::encode(text.data(), bytes.data(), bytes.size());
  return text;
}

inline std::string from_base64(std::string_view text) {
  std::string bytes(text.size(), '\0');
  const auto [written, read] =
      boost::beast::detail::base64::decode(bytes.data(), text.data(), text.size());
  check(text.find_first_not_of('=', read) == text.npos, "it is not valid base64");
  bytes.resize(written);
  return bytes;
}

}  // namespace packdot::server
