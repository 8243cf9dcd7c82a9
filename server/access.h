// Who may use the server.
#pragma once

#include <string>
#include <vector>

#include "http.h"

namespace packdot::server {

struct Access {
  /// Refuses what a web page could send behind its user's back.
  void check_sender(const HttpHead& head) const;
  void check_key(const HttpHead& head) const;
  /// Whether it comes from another site's page that was allowed, and so needs CORS headers.
  bool is_shared_with(const HttpHead& head) const;

  std::string key;  ///< none if empty
  std::vector<std::string> hosts;
  std::vector<std::string> origins;
};

}  // namespace packdot::server
