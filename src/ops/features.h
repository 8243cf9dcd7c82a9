// What an op asks for beyond its plainest form. A specialised kernel lists the features that it
// accepts, so one that is added later goes to a general kernel instead of being ignored.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>

#include "packdot/ops.h"

namespace packdot {

enum class Feature : uint8_t {
  // Of Attention:
  Lse,
  Unmasked,
  Window,
  Bf16Cache,
  CodedCache,
  PackedPages,
  Lists,
  ListPerHead,
  RaggedPages,
  QueryOffsets,
  Step,
  StepOfSeveral,
  Sinks,
  Mask,
  // Of Linear:
  Norm,
  Modulation,
  Rotation,
  Int8Groups,
  Int8Rows,
  Bias,
  SwiGlu,
  Gate,
  Residual,
};

class Features {
 public:
  constexpr Features(std::initializer_list<Feature> features = {}) {
    for (const Feature feature : features) add(feature);
  }

  constexpr void add(Feature feature, bool present = true) {
    bits_ |= static_cast<uint32_t>(present) << static_cast<int>(feature);
  }
  constexpr Features with(Features more) const { return from_bits(bits_ | more.bits_); }
  constexpr Features without(Features some) const { return from_bits(bits_ & ~some.bits_); }
  constexpr bool empty() const { return bits_ == 0; }

  /// As in "window, lists".
  std::string names() const;

 private:
  static constexpr Features from_bits(uint32_t bits) {
    Features features;
    features.bits_ = bits;
    return features;
  }

  uint32_t bits_ = 0;
};

Features features_of(const Attention& op);
Features features_of(const Linear& op);

bool accepts(Features accepted, const auto& op) {
  return features_of(op).without(accepted).empty();
}

}  // namespace packdot
