#include "io/hub/settings.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>

#include "core/check.h"
#include "core/names.h"

namespace packdot::hub {
namespace {

namespace fs = std::filesystem;

std::string variable(const char* name, const std::string& fallback = {}) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

fs::path path_variable(const char* name, const fs::path& fallback) {
  const std::string value = variable(name, fallback);
  return value.starts_with("~/") ? variable("HOME") + value.substr(1) : value;
}

std::string read_token(const fs::path& home) {
  std::string token = variable("HF_TOKEN");
  if (token.empty())
    std::getline(std::ifstream(path_variable("HF_TOKEN_PATH", home / "token")), token);
  token.erase(0, token.find_first_not_of(" \t\r\n\xEF\xBB\xBF"));
  token.erase(token.find_last_not_of(" \t\r\n") + 1);
  check(std::ranges::all_of(token, [](char c) { return c > ' ' && c <= '~'; }),
        "the Hugging Face token holds a space or a character that no token has");
  return token;
}

}  // namespace

Settings::Settings()
    : endpoint(variable("HF_ENDPOINT", "https://huggingface.co")),
      certificates(variable("CURL_CA_BUNDLE", variable("SSL_CERT_FILE"))) {
  endpoint.erase(endpoint.find_last_not_of('/') + 1);
  check(endpoint.starts_with("https://") || endpoint.starts_with("http://"),
        "HF_ENDPOINT must start with https:// or http://, but is '{}'", endpoint);

  const fs::path home =
      path_variable("HF_HOME", path_variable("XDG_CACHE_HOME", "~/.cache") / "huggingface");
  cache = path_variable("HF_HUB_CACHE", path_variable("HUGGINGFACE_HUB_CACHE", home / "hub"));
  token = read_token(home);

  const std::string timeout = variable("HF_HUB_DOWNLOAD_TIMEOUT");
  std::from_chars(timeout.data(), timeout.data() + timeout.size(), timeout_seconds);
  timeout_seconds = std::max(timeout_seconds, 1);

  const std::string flag = lower_case(variable("HF_HUB_OFFLINE"));
  offline = flag == "1" || flag == "true" || flag == "yes" || flag == "on";
}

}  // namespace packdot::hub
