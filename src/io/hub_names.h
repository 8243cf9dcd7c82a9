#pragma once

#include <string_view>

#include "core/names.h"

namespace packdot {

/// Whether it has the form OWNER/NAME.
inline bool is_hub_id(std::string_view id) {
  const auto is_word = [](std::string_view word) {
    return !word.empty() && word.size() <= 96 && word[0] != '.' && word[0] != '-' &&
           word.find("--") == word.npos && word.find("..") == word.npos &&
           lower_case(word).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789._-") ==
               word.npos;
  };
  const size_t slash = id.find('/');
  return slash != id.npos && is_word(id.substr(0, slash)) && is_word(id.substr(slash + 1));
}

}  // namespace packdot
