// Measures what a model's predictions lose when the keys or the values of a head get a format.
#pragma once

#include <array>

#include "calibration/subject.h"
#include "packdot/kv_policy.h"

namespace packdot::calibration {

enum Side : uint8_t { kKeySide, kValueSide };

/// Null unless the layer fills a KV cache.
const AttentionSpec* own_cache_of(const ModelSpec& spec, int layer);

/// Those that a search chooses among, from the narrowest. Every back end reads them quickly.
std::vector<PageFormat> kv_candidates(Side side);

struct LayerLosses {
  int layer;
  /// For each side, [candidates, KV heads]: the KL divergence to expect.
  std::array<Eigen::MatrixXd, 2> sides;
};

/// Each layer with a cache gets 2 bits in a stream of its own, which then goes through the rest of
/// the model. Other choices lose in proportion to the squared errors of their attention.
std::vector<LayerLosses> measure_kv_losses(const Subject& subject, const KvSearchOptions& options);

}  // namespace packdot::calibration
