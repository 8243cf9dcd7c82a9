#include "io/hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <exception>

#include "core/check.h"
#include "core/interrupt.h"
#include "core/names.h"

namespace packdot::hub {
namespace {

constexpr int kMostRedirects = 10;
constexpr uint64_t kMostDiscardedBytes = 16 << 20;
constexpr long kConnectSeconds = 10;
/// The hub counts requests in windows of five minutes.
constexpr int64_t kMostWaitSeconds = 300;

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

/// Empty if the answer has none.
std::string header_of(CURL* handle, const char* name) {
  curl_header* header = nullptr;
  return curl_easy_header(handle, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK ? header->value
                                                                                   : "";
}

/// RateLimit is as in "api";r=0;t=55: no request remains for 55 seconds.
int64_t seconds_to_wait(CURL* handle) {
  curl_off_t wait = 0;
  curl_easy_getinfo(handle, CURLINFO_RETRY_AFTER, &wait);
  std::string limit = header_of(handle, "ratelimit");
  std::erase(limit, ' ');
  const size_t at = limit.find(";t=", limit.find(";r=0"));
  int64_t reset = 0;
  if (at != limit.npos) std::from_chars(limit.data() + at + 3, limit.data() + limit.size(), reset);
  return std::max<int64_t>(wait, reset);
}

void check_status(CURL* handle, const std::string& origin) {
  const long status = status_of(handle);
  const std::string message = header_of(handle, "x-error-message");
  const std::string answer =
      fmt::format("HTTP {} from {}{}{:.300}", status, origin, message.empty() ? "" : ": ", message);
  if (status == 408 || status == 429 || status >= 500) {
    const int64_t wait = seconds_to_wait(handle);
    throw TransientError(
        fmt::format("{} ({}){}", status == 429 ? "too many requests" : "server error", answer,
                    wait > 0 ? fmt::format(", for {} s more", wait) : ""),
        wait);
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
      if (pause > 2s || error.wait_seconds() > kMostWaitSeconds) throw;
      if (error.wait_seconds() > 2) warn("waiting: {}", error.what());
      interruptible_sleep(std::max<std::chrono::milliseconds>(pause, error.wait_seconds() * 1s));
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
    check(header_of(handle, "content-range").starts_with(fmt::format("bytes {}-", first)),
          "the server sent another range than the one asked for");
    return first;
  }

  /// libcurl calls this also while the server is silent.
  static int poll(void* context, curl_off_t /*total*/, curl_off_t /*done*/, curl_off_t /*to_send*/,
                  curl_off_t /*sent*/) {
    try {
      poll_interrupt();
      return 0;
    } catch (...) {
      static_cast<Transfer*>(context)->error = std::current_exception();
      return 1;
    }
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
  curl_easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, &Transfer::poll);
  curl_easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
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

void Http::send(const std::string& url, bool with_token, Transfer& transfer) {
  const std::string authorization = "Authorization: Bearer " + settings_.token;
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      with_token ? curl_slist_append(nullptr, authorization.c_str()) : nullptr,
      curl_slist_free_all);
  curl_easy_setopt(handle_.get(), CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(handle_.get(), CURLOPT_URL, url.c_str());
  const CURLcode result = curl_easy_perform(handle_.get());
  if (transfer.error) std::rethrow_exception(transfer.error);
  if (result != CURLE_OK) {
    throw TransientError(
        fmt::format("the connection to {} failed: {}", origin_of(url), curl_easy_strerror(result)));
  }
}

void Http::perform(std::string url, Transfer& transfer) {
  CURL* handle = handle_.get();
  const bool head = transfer.sink == nullptr;
  const std::string range = fmt::format("{}-", transfer.first);
  curl_easy_setopt(handle, head ? CURLOPT_NOBODY : CURLOPT_HTTPGET, 1L);
  curl_easy_setopt(handle, CURLOPT_RANGE, transfer.first > 0 ? range.c_str() : nullptr);
  curl_easy_setopt(handle, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(handle, CURLOPT_XFERINFODATA, &transfer);

  // Redirects are followed here, so that each hop is judged before it gets the token.
  for (int hop = 0; hop <= kMostRedirects; ++hop) {
    const std::string origin = origin_of(url);
    check(origin.starts_with("https://") || origin.starts_with("http://"),
          "the server redirects to {}, which is not a web address", origin);
    const bool with_token = at_endpoint(url) && !settings_.token.empty() && !dropped_token_;
    send(url, with_token, transfer);
    if (with_token && status_of(handle) == 401) {
      drop_token();
      send(url, false, transfer);
      if (status_of(handle) < 400)
        warn("the hub refuses the Hugging Face token, so it is not used");
    }
    const char* next = nullptr;
    curl_easy_getinfo(handle, CURLINFO_REDIRECT_URL, &next);
    if (next == nullptr) {
      check_status(handle, origin);
      return;
    }
    if (head && !header_of(handle, "x-linked-size").empty()) return;
    url = next;
  }
  fail("more than {} redirects", kMostRedirects);
}

}  // namespace packdot::hub
