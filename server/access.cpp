#include "access.h"

#include <arpa/inet.h>

#include <algorithm>

#include "support.h"

namespace packdot::server {
namespace {

std::string name_in(const std::string& host) {
  return lower_case(host.starts_with('[') ? host.substr(1, host.find(']') - 1)
                                          : host.substr(0, host.find(':')));
}

bool is_address(const std::string& name) {
  in6_addr address{};
  return inet_pton(AF_INET, name.c_str(), &address) == 1 ||
         inet_pton(AF_INET6, name.c_str(), &address) == 1;
}

/// Takes as long wherever they differ.
bool is_same_secret(std::string_view given, std::string_view secret) {
  size_t difference = given.size() ^ secret.size();
  for (size_t i = 0; i < given.size(); ++i)
    difference |= static_cast<unsigned char>(given[i] ^ secret[i % secret.size()]);
  return difference == 0;
}

}  // namespace

void Access::check_sender(const HttpHead& head) const {
  // A page can point its own name at this machine (DNS rebinding), but it cannot know the key.
  const std::string name = name_in(head.host);
  if (key.empty() && !name.empty() && name != "localhost" && !is_address(name) &&
      std::ranges::count(hosts, name, name_in) == 0) {
    throw Refusal(403, fmt::format("the host {:.100} needs --allow-host or --api-key", name));
  }
  if (!head.origin || is_shared_with(head)) return;
  if (*head.origin != "http://" + head.host && *head.origin != "https://" + head.host)
    throw Refusal(403, fmt::format("the origin {:.100} needs --allow-origin", *head.origin));
}

void Access::check_key(const HttpHead& head) const {
  if (!key.empty() && !is_same_secret(head.key, key))
    throw Refusal(401, "the API key is missing or wrong", "invalid_api_key");
}

bool Access::is_shared_with(const HttpHead& head) const {
  return head.origin && std::ranges::count(origins, *head.origin) > 0;
}

}  // namespace packdot::server
