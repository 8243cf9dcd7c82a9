#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace packdot::flux {

/// The hash that names and seals the files of version 1 of the text cache. Those hold no key, so
/// nothing else can find them. It must never change, and nothing new is written with it.
class DigestV1 {
 public:
  DigestV1& add(std::span<const std::byte> piece);
  /// 32 hexadecimal digits.
  std::string text() const;

 private:
  std::array<uint64_t, 4> lanes_ = {1, 2, 3, 4};
};

}  // namespace packdot::flux
