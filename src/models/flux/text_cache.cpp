#include "models/flux/text_cache.h"

#include <algorithm>
#include <cstring>

#include "core/digest.h"
#include "io/input_file.h"
#include "io/output_file.h"
#include "models/flux/checks.h"
#include "models/flux/digest_v1.h"
#include "models/flux/fingerprint.h"
#include "runtime/transfer.h"

namespace packdot::flux {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostEntries = 16;

/// Files of this version are written, and those of version 1 are read too. They differ in the hash.
constexpr int kEntryVersion = 2;

/// A file is this line, a digest of its name and its values, and the values as raw f32.
std::string signature_of(int version) {
  return fmt::format("packdot text projection {}\n", version);
}

std::string ending_of(int version) {
  return version == 1 ? ".projection" : fmt::format(".v{}.projection", version);
}

std::string digest_in(int version, std::initializer_list<std::string_view> pieces) {
  const auto with = [&](auto digest) {
    for (const std::string_view piece : pieces) digest.add(std::as_bytes(std::span(piece)));
    return digest.text();
  };
  return version == 1 ? with(DigestV1()) : with(Digest());
}

std::string seal_of(const fs::path& path, std::span<const std::byte> values, int version) {
  return digest_in(version, {path.filename().string(), as_text(values)});
}

std::vector<float> floats_of(std::span<const std::byte> bytes, int64_t count) {
  check(bytes.size() == count * sizeof(float), "it has {} bytes of values, not {}", bytes.size(),
        count * sizeof(float));
  std::vector<float> values(count);
  std::memcpy(values.data(), bytes.data(), bytes.size());
  check_values("it", values, count);
  return values;
}

std::vector<float> read_entry(const fs::path& path, int64_t count, int version) {
  const std::string signature = signature_of(version);
  const MappedFile file(path);
  return about(fmt::format("the cache file {} is damaged", path.string()), [&] {
    const std::string_view text = as_text(file.bytes());
    check(text.starts_with(signature) && text.size() >= signature.size() + Digest::kDigits,
          "its header is wrong");
    const std::span<const std::byte> bytes =
        file.bytes().subspan(signature.size() + Digest::kDigits);
    std::vector<float> values = floats_of(bytes, count);
    check(text.substr(signature.size(), Digest::kDigits) == seal_of(path, bytes, version),
          "its checksum is wrong");
    return values;
  });
}

void write_entry(const fs::path& path, std::span<const float> values) {
  std::error_code reported_below;
  fs::create_directories(path.parent_path(), reported_below);
  const std::string header =
      signature_of(kEntryVersion) + seal_of(path, std::as_bytes(values), kEntryVersion);
  OutputFile file(path);
  file.write(std::as_bytes(std::span(header)));
  file.write(std::as_bytes(values));
  file.commit();
}

}  // namespace

bool has_v1_entries(const fs::path& folder) {
  std::error_code unreadable;
  return std::ranges::any_of(fs::directory_iterator(folder, unreadable), [](const fs::path& file) {
    return file.extension() == ending_of(1) && !file.stem().has_extension();
  });
}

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

fs::path TextCache::path_of(const Text& text, int version) const {
  if (folder_.empty() || text.key.empty()) return {};
  // Devices round differently, and a hit must give the picture that a miss would.
  const std::string name = digest_in(
      version,
      {signature_of(version), key_in_version(weights_.text_input_identity, version),
       device_.info().name, std::to_string(text.tokens), key_in_version(text.key, version)});
  return folder_ / (name + ending_of(version));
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
  for (const int version : {kEntryVersion, 1}) {
    const fs::path stored = path_of(text, version);
    if (std::error_code absent; !fs::exists(stored, absent)) continue;
    std::vector<float> values;
    attempt("making it again", [&] { values = read_entry(stored, count, version); });
    if (values.empty()) break;
    return {to_device(device_, values, text.tokens), TextSource::Disk};
  }
  const fs::path path = path_of(text, kEntryVersion);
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
