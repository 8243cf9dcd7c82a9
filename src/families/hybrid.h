// What Qwen3-Next and its successors share: Gated DeltaNet, with gated attention in every few
// layers.
#pragma once

#include "families/family.h"

namespace packdot {

/// All but the feed-forward networks. `qwen4` has other defaults, and more choices.
void import_hybrid(HfConfig& config, bool qwen4 = false);
/// With their shared one.
void import_hybrid_experts(HfConfig& config);

/// `mixer` needs only its order of heads, and the form in which converters write its gates.
void describe_hybrid(SpecReader& model, DeltaNetSpec mixer, const FeedForwardSpec& feed_forward);
ExpertsSpec hybrid_experts(SpecReader& model);

/// Counts an MTP head's layer in the keys, as GGUF does.
void declare_mtp_layer(HfConfig& config, const ModelSpec& spec);

}  // namespace packdot
