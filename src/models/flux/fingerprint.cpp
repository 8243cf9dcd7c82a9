#include "models/flux/fingerprint.h"

#include <fmt/ranges.h>

#include <optional>

#include "core/digest.h"
#include "models/flux/digest_v1.h"

namespace packdot::flux {
namespace {

/// Stands between the two digests of a fingerprint.
constexpr std::string_view kBeforeV1 = "~packdot-v1~";

class Fingerprint {
 public:
  explicit Fingerprint(bool v1) {
    if (v1) v1_.emplace();
  }

  Fingerprint& add(std::span<const std::byte> piece) {
    digest_.add(piece);
    if (v1_) v1_->add(piece);
    return *this;
  }

  std::string text() const {
    return v1_ ? fmt::format("{}{}{}", digest_.text(), kBeforeV1, v1_->text()) : digest_.text();
  }

 private:
  Digest digest_;
  std::optional<DigestV1> v1_;
};

}  // namespace

std::string fingerprint_of(std::span<const std::byte> data, bool v1) {
  return Fingerprint(v1).add(data).text();
}

std::string fingerprint_of(std::span<const CheckpointTensor> tensors, bool v1) {
  Fingerprint fingerprint(v1);
  for (const CheckpointTensor& tensor : tensors) {
    const PackedMatrix matrix = tensor.read();
    const std::string header =
        fmt::format("{} {} [{}] {} {}", tensor.name, tensor.type, fmt::join(tensor.shape, " "),
                    matrix.group, matrix.multiplier);
    fingerprint.add(std::as_bytes(std::span(header)));
    fingerprint.add(matrix.data).add(matrix.scales).add(matrix.zeros);
  }
  return fingerprint.text();
}

std::string key_in_version(std::string key, int version) {
  for (size_t at = 0; (at = key.find(kBeforeV1, Digest::kDigits)) != std::string::npos;) {
    key.erase(version == 1 ? at - Digest::kDigits : at, Digest::kDigits + kBeforeV1.size());
  }
  return key;
}

}  // namespace packdot::flux
