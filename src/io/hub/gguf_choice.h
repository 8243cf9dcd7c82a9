#pragma once

#include <set>
#include <string>
#include <string_view>

namespace packdot::hub {

/// The GGUF file that a hub name means, given what follows its colon. Unless `files` are `all` that
/// the repository has, one is not chosen just for being alone.
std::string choose_gguf(const std::set<std::string>& files, bool all, std::string_view type);

}  // namespace packdot::hub
