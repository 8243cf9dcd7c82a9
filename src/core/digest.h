#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace packdot {

/// 128 bits that tell apart data that differs by accident. It is as quick as memory, the same on
/// every machine, and no defence against collisions that are made on purpose.
class Digest {
 public:
  /// Where one piece ends and the next begins matters too.
  Digest& add(std::span<const std::byte> piece);
  Digest& add(std::string_view piece) { return add(std::as_bytes(std::span(piece))); }

  /// 32 hexadecimal digits.
  std::string text() const;

 private:
  std::array<uint64_t, 4> lanes_ = {1, 2, 3, 4};
};

}  // namespace packdot
