#include "io/hub/blob.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <system_error>

#include "core/check.h"
#include "core/interrupt.h"
#include "core/memory.h"
#include "core/os.h"
#include "io/output_file.h"

namespace packdot::hub {
namespace {

namespace fs = std::filesystem;

class AppendedFile {
 public:
  explicit AppendedFile(fs::path path) : path_(std::move(path)) {
    std::error_code error;
    fs::create_directories(path_.parent_path(), error);
    check(!error, "cannot create {}: {}", path_.parent_path().string(), error.message());
    descriptor_ = open_for_writing(path_, O_CREAT | O_APPEND);
    check_written(descriptor_ >= 0, path_);
  }
  AppendedFile(const AppendedFile&) = delete;
  AppendedFile& operator=(const AppendedFile&) = delete;
  ~AppendedFile() { close(descriptor_); }

  const fs::path& path() const { return path_; }
  uint64_t size() const { return lseek(descriptor_, 0, SEEK_END); }
  void clear() const { check_written(ftruncate(descriptor_, 0) == 0, path_); }
  void sync() const { check_written(os::flush_to_disk(descriptor_), path_); }

  void append(std::string_view bytes) const {
    write_fully(descriptor_, std::as_bytes(std::span(bytes)), path_);
  }

  /// The kind of lock that huggingface_hub takes. On a file system without locks, the hash is what
  /// catches two writers.
  void lock() const {
    using namespace std::chrono_literals;
    for (auto waited = 0ms; flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
         waited += 50ms) {
      if (waited == 2s) warn("waiting for another process, which is downloading the same file");
      interruptible_sleep(50ms);
    }
  }

 private:
  fs::path path_;
  int descriptor_ = -1;
};

/// True also for an etag that is neither kind of hash, as a mirror may give.
bool has_hash(const fs::path& path, const std::string& etag) {
  const bool git = etag.size() == 40;
  if ((!git && etag.size() != 64) || etag.find_first_not_of("0123456789abcdef") != etag.npos) {
    return true;
  }
  const MappedFile file(path);
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> state(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  check(EVP_DigestInit(state.get(), git ? EVP_sha1() : EVP_sha256()) == 1, "cannot start a hash");
  if (git) {
    const std::string header = fmt::format("blob {}", file.bytes().size());
    EVP_DigestUpdate(state.get(), header.c_str(), header.size() + 1);
  }
  for (auto rest = file.bytes(); !rest.empty();) {
    const auto piece = rest.first(std::min<size_t>(rest.size(), 16 << 20));
    EVP_DigestUpdate(state.get(), piece.data(), piece.size());
    file.release(piece);
    poll_interrupt();
    rest = rest.subspan(piece.size());
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  EVP_DigestFinal(state.get(), digest.data(), nullptr);
  std::string hex;
  for (size_t i = 0; i < etag.size() / 2; ++i) hex += fmt::format("{:02x}", digest[i]);
  return hex == etag;
}

void complete(Http& http, const Blob& blob, const AppendedFile& file,
              const std::function<void(uint64_t)>& progress) {
  const auto sink = [&](uint64_t position, std::string_view bytes) {
    const bool too_long = position + bytes.size() > blob.size;
    if (position == 0 || too_long) file.clear();
    check(!too_long, "the server sent more than the size it stated, {} bytes", blob.size);
    file.append(bytes);
    progress(position + bytes.size());
  };
  // An attempt that gets further starts the count of retries afresh.
  while (file.size() < blob.size) {
    with_retries([&, before = file.size()] {
      try {
        http.get(blob.url_path, file.size(), sink);
      } catch (const TransientError&) {
        if (file.size() <= before) throw;
      }
      if (file.size() <= before) {
        throw TransientError(fmt::format("the server sent {} bytes of the size it stated, {}",
                                         file.size(), blob.size));
      }
    });
  }
}

}  // namespace

Blob describe_blob(Http& http, const std::string& url_path) {
  std::map<std::string, std::string> headers;
  with_retries([&] { headers = http.head(url_path); });
  const auto either = [&](const char* first, const char* second) {
    return headers[headers.contains(first) ? first : second];
  };
  Blob blob{url_path, either("x-linked-etag", "etag")};
  if (blob.etag.starts_with("W/")) blob.etag.erase(0, 2);
  std::erase(blob.etag, '"');
  const std::string size = either("x-linked-size", "content-length");
  check(std::from_chars(size.data(), size.data() + size.size(), blob.size).ec == std::errc(),
        "the server does not state its size");
  return blob;
}

void download_blob(Http& http, const Blob& blob, const fs::path& target, const fs::path& lock,
                   const StartCheck& check_start, const std::function<void(uint64_t)>& progress) {
  const AppendedFile guard(lock);
  guard.lock();
  if (fs::exists(target) && fs::file_size(target) == blob.size) return;

  const AppendedFile partial(target.string() + ".incomplete");
  if (partial.size() > blob.size) partial.clear();
  // At each doubling, so that a long header is not read over and over.
  uint64_t next_check = check_start ? 1 : UINT64_MAX;
  const auto checked_progress = [&](uint64_t done) {
    if (done >= next_check || (done == blob.size && next_check != UINT64_MAX)) {
      try {
        next_check = check_start(partial.path()) ? UINT64_MAX : 2 * done;
      } catch (const Error&) {
        fs::remove(partial.path());
        throw;
      }
    }
    progress(done);
  };
  // What an earlier run left may be the bad part, so a resumed download gets a second chance.
  for (bool resumed = partial.size() > 0;; resumed = false) {
    complete(http, blob, partial, checked_progress);
    if (has_hash(partial.path(), blob.etag)) break;
    partial.clear();
    check(resumed, "the download is corrupt: its hash is not {}", blob.etag);
  }
  partial.sync();
  fs::rename(partial.path(), target);
}

}  // namespace packdot::hub
