// What Qwen4 and its preview, Qwen3.8-Flash-Next, add to a hybrid: residual streams, an index of
// pooled keys, and an optional table of n-grams.
#pragma once

#include "families/hybrid.h"

namespace packdot {

/// All but the feed-forward networks.
void import_streamed(HfConfig& config);
void import_streamed_experts(HfConfig& config);
/// `sigmoid_gate` is DeltaNet's, where the file does not say.
void describe_streamed(SpecReader& model, const FeedForwardSpec& feed_forward,
                       bool sigmoid_gate = false);

}  // namespace packdot
