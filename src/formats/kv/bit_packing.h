#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "core/floats.h"

namespace packdot::kv {

/// Eight codes, one in each byte, as 8 * bits consecutive bits.
inline uint64_t close_gaps(uint64_t codes, int bits) {
  constexpr uint64_t kBytes = 0x00FF00FF00FF00FF;
  constexpr uint64_t kPairs = 0x0000FFFF0000FFFF;
  constexpr uint64_t kQuads = 0x00000000FFFFFFFF;
  codes = (codes & kBytes) | (codes & ~kBytes) >> (8 - bits);
  codes = (codes & kPairs) | (codes & ~kPairs) >> (16 - 2 * bits);
  return (codes & kQuads) | (codes & ~kQuads) >> (32 - 4 * bits);
}

/// Writes the bytes that the little-endian bit string of `codes` touches. Each code must fit.
inline void pack_bits(std::span<const uint8_t> codes, int bits, std::byte* words) {
  for (; codes.size() >= 8; codes = codes.subspan(8), words += bits) {
    const uint64_t packed = close_gaps(load_unaligned<uint64_t>(codes.data()), bits);
    std::memcpy(words, &packed, bits);
  }
  if (codes.empty()) return;
  uint64_t rest = 0;
  std::memcpy(&rest, codes.data(), codes.size());
  rest = close_gaps(rest, bits);
  std::memcpy(words, &rest, (codes.size() * bits + 7) / 8);
}

}  // namespace packdot::kv
