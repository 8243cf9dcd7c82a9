#include "models/flux/digest_v1.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/floats.h"

namespace packdot::flux {
namespace {

constexpr uint64_t scrambled(uint64_t bits) {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 32) * kGoldenRatio;
  return (bits ^ bits >> 29) * kGoldenRatio;
}

}  // namespace

DigestV1& DigestV1::add(std::span<const std::byte> piece) {
  auto lanes = lanes_;
  const auto absorb = [&](const std::byte* block) {
    for (size_t i = 0; i < lanes.size(); ++i) {
      lanes[i] = scrambled(lanes[i] ^ load_unaligned<uint64_t>(block + 8 * i));
    }
  };
  const size_t whole = piece.size() - piece.size() % sizeof(lanes);
  for (size_t at = 0; at < whole; at += sizeof(lanes)) absorb(&piece[at]);
  std::array<std::byte, sizeof(lanes)> rest{};
  std::ranges::copy(piece.subspan(whole), rest.begin());
  absorb(rest.data());
  for (uint64_t& lane : lanes) lane = scrambled(lane + piece.size());
  lanes_ = lanes;
  return *this;
}

std::string DigestV1::text() const {
  uint64_t forwards = 0;
  uint64_t backwards = 0;
  for (size_t i = 0; i < lanes_.size(); ++i) {
    forwards = scrambled(forwards ^ lanes_[i]);
    backwards = scrambled(backwards + lanes_[lanes_.size() - 1 - i]);
  }
  return fmt::format("{:016x}{:016x}", forwards, backwards);
}

}  // namespace packdot::flux
