#include "core/digest.h"

#include <fmt/format.h>

#include <iterator>

#define XXH_INLINE_ALL  // so that a program needs no library for it
#include <xxhash.h>

namespace packdot {

Digest& Digest::add(std::span<const std::byte> piece) {
  XXH128_canonical_t hash;
  XXH128_canonicalFromHash(&hash, XXH3_128bits(piece.data(), piece.size()));
  hashes_.append(std::begin(hash.digest), std::end(hash.digest));
  return *this;
}

std::string Digest::text() const {
  const XXH128_hash_t hash = XXH3_128bits(hashes_.data(), hashes_.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace packdot
