#include "ops/features.h"

#include <array>
#include <string_view>

#include "ops/op.h"

namespace packdot {

std::string Features::names() const {
  constexpr auto kFeatureNames =
      std::to_array<std::string_view>({"lse",          "no mask",
                                       "window",       "bf16 cache",
                                       "coded cache",  "compressed pages",
                                       "lists",        "a list for each head",
                                       "ragged pages", "query offsets",
                                       "step",         "a step of several tokens",
                                       "sinks",        "mask",
                                       "norm",         "modulation",
                                       "rotation",     "int8 groups",
                                       "int8 rows",    "bias",
                                       "swiglu",       "gate",
                                       "residual"});
  static_assert(kFeatureNames.size() == static_cast<size_t>(Feature::Residual) + 1);
  std::string text;
  for (size_t i = 0; i < kFeatureNames.size(); ++i) {
    if ((bits_ >> i & 1) != 0) text.append(text.empty() ? "" : ", ").append(kFeatureNames[i]);
  }
  return text;
}

// These name every field of their op, so a new one does not compile until it is considered here.

Features features_of(const Attention& op) {
  const auto& [q, cache, page_table, query_starts, lengths, y, lse, scale, causal, packed,
               packed_table, exact_pages, selected, list_per_head, block_pages, ragged,
               query_offsets, step, window, sinks, mask] = op;
  Features features;
  features.add(Feature::Lse, static_cast<bool>(lse));
  features.add(Feature::Unmasked, !causal);
  features.add(Feature::Window, window > 0);
  features.add(Feature::Bf16Cache, cache.keys.type == DType::BF16);
  features.add(Feature::CodedCache, is_coded(cache));
  features.add(Feature::PackedPages, static_cast<bool>(packed.keys));
  features.add(Feature::Lists, static_cast<bool>(selected));
  features.add(Feature::ListPerHead, selected && list_per_head);
  features.add(Feature::RaggedPages, !page_table);
  features.add(Feature::QueryOffsets, static_cast<bool>(query_offsets));
  features.add(Feature::Step, step.has_value());
  features.add(Feature::StepOfSeveral, step && step->most_tokens > 1);
  features.add(Feature::Sinks, static_cast<bool>(sinks));
  features.add(Feature::Mask, static_cast<bool>(mask));
  return features;
}

Features features_of(const Linear& op) {
  const auto& [x, weights, y, norm, bias, swiglu, residual, gate, modulation, activations, rotation,
               signs, activation] = op;
  Features features;
  features.add(Feature::Norm, static_cast<bool>(norm.weight));
  features.add(Feature::Modulation, static_cast<bool>(modulation.scale));
  features.add(Feature::Rotation, rotation > 0);
  features.add(Feature::Int8Groups, activations == Activations::Int8Groups);
  features.add(Feature::Int8Rows, activations == Activations::Int8Rows);
  features.add(Feature::Bias, static_cast<bool>(bias));
  features.add(Feature::SwiGlu, swiglu);
  features.add(Feature::Gate, static_cast<bool>(gate));
  features.add(Feature::Residual, static_cast<bool>(residual));
  return features;
}

}  // namespace packdot
