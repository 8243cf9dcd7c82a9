#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace packdot {

/// XXH3's 128 bits, which tell apart data that differs by accident. They are the same on every
/// machine, and no defence against collisions that are made on purpose.
class Digest {
 public:
  static constexpr size_t kDigits = 32;

  /// Where one piece ends and the next begins matters too.
  Digest& add(std::span<const std::byte> piece);
  Digest& add(std::string_view piece) { return add(std::as_bytes(std::span(piece))); }

  /// The hash of the pieces' own hashes, in hexadecimal.
  std::string text() const;

 private:
  std::string hashes_;  ///< each in xxHash's canonical byte order
};

}  // namespace packdot
