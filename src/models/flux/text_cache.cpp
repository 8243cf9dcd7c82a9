#include "models/flux/text_cache.h"

#include <algorithm>
#include <cstring>

#include "core/digest.h"
#include "io/input_file.h"
#include "io/output_file.h"
#include "models/flux/checks.h"
#include "runtime/transfer.h"

namespace packdot::flux {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostEntries = 16;

/// A file is this line, a digest of its name and its values, and the values as raw f32. The line is
/// part of the key too, so another version's files are never opened.
constexpr std::string_view kSignature = "packdot text projection 1\n";
constexpr size_t kDigestBytes = 32;

std::string seal_of(const fs::path& path, std::span<const std::byte> values) {
  return Digest().add(path.filename().string()).add(values).text();
}

std::vector<float> floats_of(std::span<const std::byte> bytes, int64_t count) {
  check(bytes.size() == count * sizeof(float), "it has {} bytes of values, not {}", bytes.size(),
        count * sizeof(float));
  std::vector<float> values(count);
  std::memcpy(values.data(), bytes.data(), bytes.size());
  check_values("it", values, count);
  return values;
}

std::vector<float> read_entry(const fs::path& path, int64_t count) {
  const MappedFile file(path);
  return about(fmt::format("the cache file {} is damaged", path.string()), [&] {
    const std::string_view text = as_text(file.bytes());
    check(text.starts_with(kSignature) && text.size() >= kSignature.size() + kDigestBytes,
          "its header is wrong");
    const std::span<const std::byte> bytes = file.bytes().subspan(kSignature.size() + kDigestBytes);
    std::vector<float> values = floats_of(bytes, count);
    check(text.substr(kSignature.size(), kDigestBytes) == seal_of(path, bytes),
          "its checksum is wrong");
    return values;
  });
}

void write_entry(const fs::path& path, std::span<const float> values) {
  std::error_code reported_below;
  fs::create_directories(path.parent_path(), reported_below);
  const std::string header = std::string(kSignature) + seal_of(path, std::as_bytes(values));
  OutputFile file(path);
  file.write(std::as_bytes(std::span(header)));
  file.write(std::as_bytes(values));
  file.commit();
}

}  // namespace

TextCache::TextCache(Device device, const TransformerWeights& weights,
                     const DenoiserOptions& options)
    : device_(std::move(device)),
      weights_(weights),
      folder_(options.text_cache),
      warn_(options.warn) {}

template <class Work>
void TextCache::attempt(std::string_view consequence, const Work& work) const {
  try {
    work();
  } catch (const Error& error) {
    if (warn_) warn_(fmt::format("{}; {}", error.what(), consequence));
  }
}

fs::path TextCache::path_of(const Text& text) const {
  if (folder_.empty() || text.key.empty()) return {};
  // Devices round differently, and a hit must give the picture that a miss would.
  Digest digest;
  digest.add(kSignature).add(weights_.text_input_identity).add(device_.info().name);
  digest.add(std::to_string(text.tokens)).add(text.key);
  return folder_ / (digest.text() + ".projection");
}

Buffer TextCache::compute(const Text& text) const {
  check(static_cast<bool>(text.context),
        "the text has no context, and its projection is not stored");
  const Matrix& matrix = weights_.text_input.weights;
  const std::vector<float> context = text.context();
  check(std::ssize(context) == text.tokens * matrix.cols(),
        "the context has {} values, which are not {} tokens of the model's width, {}",
        context.size(), text.tokens, matrix.cols());
  check_values("the context", context, std::ssize(context));
  const Buffer input = to_device(device_, context, text.tokens);
  Buffer rows = device_.allocate(DType::F32, text.tokens, matrix.rows());
  device_.run(weights_.text_input(input, rows));
  device_.synchronize();
  return rows;
}

std::vector<float> TextCache::read_given(const Text& text) const {
  std::vector<float> values;
  if (text.projection.empty()) return values;
  attempt("computing the projection instead", [&] {
    const MappedFile file(text.projection);
    values = about(text.projection.string(), [&] {
      return floats_of(file.bytes(), text.tokens * weights_.text_input.weights.rows());
    });
  });
  return values;
}

TextProjection TextCache::fetch(const Text& text) const {
  const int64_t count = text.tokens * weights_.text_input.weights.rows();
  const fs::path path = path_of(text);
  std::vector<float> values;
  if (std::error_code absent; fs::exists(path, absent)) {
    attempt("making it again", [&] { values = read_entry(path, count); });
    if (!values.empty()) return {to_device(device_, values, text.tokens), TextSource::Disk};
  }
  TextProjection found = {compute(text), TextSource::Computed};
  if (!path.empty()) {
    attempt("the projection is not kept", [&] { write_entry(path, to_host(device_, found.rows)); });
  }
  return found;
}

TextProjection TextCache::get(const Text& text) {
  // Nothing ties the file to the key, so it must not be found under it later.
  if (const std::vector<float> given = read_given(text); !given.empty()) {
    return {to_device(device_, given, text.tokens), TextSource::File};
  }
  if (text.key.empty()) return fetch(text);
  const auto known = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.key == text.key && entry.rows.tensor().rows == text.tokens;
  });
  if (known != entries_.end()) {
    std::rotate(entries_.begin(), known, known + 1);
    return {entries_.front().rows, TextSource::Memory};
  }
  TextProjection found = fetch(text);
  if (entries_.size() == kMostEntries) entries_.pop_back();
  entries_.insert(entries_.begin(), {text.key, found.rows});
  return found;
}

}  // namespace packdot::flux
