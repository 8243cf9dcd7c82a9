#include "io/hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <thread>

#include "core/check.h"
#include "core/names.h"

namespace packdot::hub {
namespace {

constexpr int kMostRedirects = 10;
constexpr uint64_t kMostDiscardedBytes = 16 << 20;
constexpr long kConnectSeconds = 10;

/// The scheme, host and port.
std::string origin_of(std::string_view url) {
  return lower_case(url.substr(0, url.find('/', url.find("://") + 3)));
}

std::string escaped(std::string_view path) {
  std::string result;
  for (const char c : path) {
    const bool plain = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
                       std::string_view("/-._~").find(c) != std::string_view::npos;
    result += plain ? std::string(1, c) : fmt::format("%{:02X}", static_cast<uint8_t>(c));
  }
  return result;
}

long status_of(CURL* handle) {
  long status = 0;
  curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
  return status;
}

void check_status(CURL* handle, const std::string& origin) {
  const long status = status_of(handle);
  const std::string answer = fmt::format("HTTP {} from {}", status, origin);
  if (status == 408 || status == 429 || status >= 500) {
    curl_off_t wait = 0;
    curl_easy_getinfo(handle, CURLINFO_RETRY_AFTER, &wait);
    throw TransientError(
        fmt::format("{} ({})", status == 429 ? "too many requests" : "server error", answer), wait);
  }
  check(status != 401 && status != 403,
        "access denied ({}): the name is wrong, or HF_TOKEN must hold a token that may read it",
        answer);
  check(status != 404, "not found ({})", answer);
  check(status == 200 || status == 206, "unexpected answer ({})", answer);
}

}  // namespace

void with_retries(const std::function<void()>& attempt) {
  using namespace std::chrono_literals;
  for (auto pause = 250ms;; pause *= 2) {
    try {
      attempt();
      return;
    } catch (const TransientError& error) {
      if (pause > 2s || error.wait_seconds() > 60) throw;
      std::this_thread::sleep_for(
          std::max<std::chrono::milliseconds>(pause, error.wait_seconds() * 1s));
    }
  }
}

struct Http::Transfer {
  CURL* handle;
  const Sink* sink = nullptr;  ///< null for HEAD
  uint64_t first = 0;
  uint64_t received = 0;
  uint64_t discarded = 0;  ///< of error pages and redirects
  std::exception_ptr error;

  /// Where the body starts in the file.
  uint64_t start() const {
    if (status_of(handle) != 206) return 0;
    curl_header* range = nullptr;
    check(curl_easy_header(handle, "content-range", 0, CURLH_HEADER, -1, &range) == CURLHE_OK &&
              std::string_view(range->value).starts_with(fmt::format("bytes {}-", first)),
          "the server sent another range than the one asked for");
    return first;
  }

  static size_t receive(char* bytes, size_t /*one*/, size_t count, void* context) {
    Transfer& transfer = *static_cast<Transfer*>(context);
    try {
      if (status_of(transfer.handle) / 100 != 2) {
        transfer.discarded += count;
        check(transfer.discarded <= kMostDiscardedBytes,
              "the server's refusal (HTTP {}) never ends", status_of(transfer.handle));
        return count;
      }
      (*transfer.sink)(transfer.start() + transfer.received, {bytes, count});
      transfer.received += count;
      return count;
    } catch (...) {
      transfer.error = std::current_exception();
      return 0;
    }
  }
};

Http::Http(Settings settings)
    : settings_(std::move(settings)), handle_(curl_easy_init(), curl_easy_cleanup) {
  CURL* handle = handle_.get();
  check(handle != nullptr, "cannot start libcurl");
  const long timeout = settings_.timeout_seconds;
  curl_easy_setopt(handle, CURLOPT_USERAGENT, "packdot");
  curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, std::min(timeout, kConnectSeconds));
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, timeout);
  curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, 512L << 10);
  curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, &Transfer::receive);
  if (!settings_.certificates.empty()) {
    curl_easy_setopt(handle, CURLOPT_CAINFO, settings_.certificates.c_str());
  }
}

std::map<std::string, std::string> Http::head(std::string_view path) {
  Transfer transfer{handle_.get()};
  perform(settings_.endpoint + escaped(path), transfer);
  std::map<std::string, std::string> headers;
  curl_header* header = nullptr;
  while ((header = curl_easy_nextheader(handle_.get(), CURLH_HEADER, -1, header)) != nullptr) {
    headers[lower_case(header->name)] = header->value;
  }
  return headers;
}

void Http::get(std::string_view path, uint64_t first, const Sink& sink) {
  Transfer transfer{handle_.get(), &sink, first};
  perform(settings_.endpoint + escaped(path), transfer);
}

bool Http::at_endpoint(std::string_view url) const {
  return origin_of(url) == origin_of(settings_.endpoint);
}

void Http::perform(std::string url, Transfer& transfer) {
  CURL* handle = handle_.get();
  const bool head = transfer.sink == nullptr;
  const std::string range = fmt::format("{}-", transfer.first);
  curl_easy_setopt(handle, head ? CURLOPT_NOBODY : CURLOPT_HTTPGET, 1L);
  curl_easy_setopt(handle, CURLOPT_RANGE, transfer.first > 0 ? range.c_str() : nullptr);
  curl_easy_setopt(handle, CURLOPT_WRITEDATA, &transfer);

  // Redirects are followed here, so that each hop is judged before it gets the token.
  for (int hop = 0; hop <= kMostRedirects; ++hop) {
    const std::string origin = origin_of(url);
    check(origin.starts_with("https://") || origin.starts_with("http://"),
          "the server redirects to {}, which is not a web address", origin);
    const std::string authorization = "Authorization: Bearer " + settings_.token;
    const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
        at_endpoint(url) && !settings_.token.empty()
            ? curl_slist_append(nullptr, authorization.c_str())
            : nullptr,
        curl_slist_free_all);
    curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers.get());
    curl_easy_setopt(handle, CURLOPT_URL, url.c_str());
    const CURLcode result = curl_easy_perform(handle);
    if (transfer.error) std::rethrow_exception(transfer.error);
    if (result != CURLE_OK) {
      throw TransientError(
          fmt::format("the connection to {} failed: {}", origin, curl_easy_strerror(result)));
    }
    const char* next = nullptr;
    curl_easy_getinfo(handle, CURLINFO_REDIRECT_URL, &next);
    if (next == nullptr) {
      check_status(handle, origin);
      return;
    }
    curl_header* size = nullptr;
    if (head && curl_easy_header(handle, "x-linked-size", 0, CURLH_HEADER, -1, &size) == CURLHE_OK)
      return;
    url = next;
  }
  fail("more than {} redirects", kMostRedirects);
}

}  // namespace packdot::hub
