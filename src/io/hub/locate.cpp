#include "io/hub/locate.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "core/check.h"
#include "core/interrupt.h"
#include "io/convert.h"
#include "io/flux/parts.h"
#include "io/hub/fetch.h"
#include "io/hub_names.h"
#include "io/input_file.h"
#include "packdot/hub.h"

namespace packdot {
namespace hub {
namespace {

namespace fs = std::filesystem;

using Fetch = std::function<fs::path(Fetcher&)>;
using Open = std::function<void(const fs::path&)>;

/// A hub name, on its way to a path.
class Search {
 public:
  /// `verify` stands in for a request's missing `open` where an older revision could serve instead.
  Search(std::string id, std::string_view type, const Request& request, Fetch fetch,
         const Open& verify)
      : id_(std::move(id)),
        repository_(
            about(id_, [&] { return Repository(settings_, id_, watched(request.progress)); })),
        cached_(repository_.cache().revisions()),
        fetcher_(repository_, type, request),
        fetch_(std::move(fetch)),
        open_(request.open),
        verify_(verify) {}

  fs::path run() {
    std::optional<Revision> newest;
    try {
      repository_.use_hub();
      newest = repository_.revision();
      fs::path path = attempt();
      repository_.keep();
      return path;
    } catch (const Error& error) {
      if (cancelled_) throw;
      poll_interrupt();
      return from_cache(newest, error);
    }
  }

 private:
  Progress watched(const Progress& progress) {
    return [this, progress](std::string_view file, uint64_t done, uint64_t total) {
      cancelled_ = true;  // unless it returns
      if (progress) progress(file, done, total);
      cancelled_ = false;
    };
  }

  fs::path attempt() {
    fs::path path = fetch_(fetcher_);
    const auto is_other = [&](const Revision& other) {
      return other.commit != repository_.revision().commit;
    };
    if (open_) {
      open_(path);
    } else if (std::ranges::any_of(cached_, is_other)) {
      verify_(path);
    }
    return path;
  }

  /// `newest` is what the hub listed, if it did, before `failure`.
  fs::path from_cache(const std::optional<Revision>& newest, const Error& failure) {
    std::string lack;  // of the first revision
    for (const Revision& revision : cached_) {
      try {
        repository_.use_cached(newest && newest->commit == revision.commit ? *newest : revision);
        fs::path path = attempt();
        if (!settings_.offline || !lack.empty()) {
          warn("{}: using revision {:.8} from the cache: {}", id_, revision.commit,
               settings_.offline ? lack : failure.what());
        }
        return path;
      } catch (const Error& error) {
        if (lack.empty()) lack = error.what();
      }
    }
    if (newest) fail_like(failure, "{}: {}", id_, failure.what());
    check(!repository_.cache().main().empty() && !lack.empty(),
          "{}: not a local path, not in the cache, and not to be had from the hub: {}", id_,
          failure.what());
    fail("{} (from the cache alone: {}): {}", id_, failure.what(), lack);
  }

  std::string id_;
  Settings settings_;
  bool cancelled_ = false;
  Repository repository_;
  std::vector<Revision> cached_;
  Fetcher fetcher_;
  Fetch fetch_;
  Open open_;
  Open verify_;
};

fs::path find(std::string_view name, const Request& request, const Fetch& fetch,
              const Open& verify) {
  std::error_code error;
  const fs::file_status status = fs::symlink_status(name, error);
  if (exists(status)) {
    if (request.open) request.open(name);
    return name;
  }
  check(status_known(status), "cannot read {}: {}", name, error.message());

  const size_t colon = name.find(':');
  const std::string id(name.substr(0, colon));
  const std::string_view type = colon == name.npos ? "" : name.substr(colon + 1);
  const bool file_name =
      colon == name.npos &&
      (id.ends_with(".gguf") || id.ends_with(".safetensors") || id.ends_with(".json"));
  check(!file_name, "cannot read {}: no such file", name);
  check(is_hub_id(id), "cannot read {}: no such file or folder, and a hub name is OWNER/NAME",
        name);
  try {
    return Search(id, type, request, fetch, verify).run();
  } catch (const fs::filesystem_error& failure) {
    fail("cannot use {}: {}", failure.path1().string(), failure.code().message());
  }
}

}  // namespace

fs::path locate(std::string_view name, const Request& request) {
  return find(name, request, &Fetcher::model, [](const fs::path& path) { flux::open_any(path); });
}

fs::path locate_adapter(std::string_view name, const Request& request) {
  return find(name, request, &Fetcher::adapter, request.open);
}

}  // namespace hub

std::filesystem::path locate_model(std::string_view name, const Progress& progress) {
  return hub::locate(name, {progress});
}

std::filesystem::path locate_metadata(std::string_view name, const Progress& progress) {
  return hub::find(name, {progress}, &hub::Fetcher::metadata,
                   [](const std::filesystem::path& path) { Checkpoint::open_metadata(path); });
}

std::filesystem::path locate_image_parts(std::string_view name, std::span<const ImagePart> parts,
                                         const Progress& progress) {
  check(!parts.empty(), "locate_image_parts: there are no parts");
  const auto verify = [&](const std::filesystem::path& path) {
    for (const ImagePart part : flux::is_pipeline(path) ? parts : parts.first(1))
      open_image_part(path, part);
  };
  return hub::find(
      name, {.progress = progress, .check_header = check_readable},
      [&](hub::Fetcher& fetcher) { return fetcher.image_parts(parts); }, verify);
}

std::filesystem::path locate_image_part(std::string_view name, ImagePart part,
                                        const Progress& progress) {
  return locate_image_parts(name, {&part, 1}, progress);
}

}  // namespace packdot
