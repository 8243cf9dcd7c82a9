#include "models/blocks/head_rope.h"

namespace packdot {
namespace {

/// The kernels turn whole heads, so a partial RoPE has its pairs moved half a head apart, and
/// those between them turn by 0. q and k are reordered alike, which changes no score.
RowRuns spread_pairs(int64_t heads, int64_t size, int64_t rotated) {
  const int64_t pairs = rotated / 2;
  const int64_t still = (size - rotated) / 2;
  RowRuns runs;
  for (int64_t first = 0; first < heads * size; first += size) {
    runs.insert(runs.end(), {{first, pairs},
                             {first + rotated, still},
                             {first + pairs, pairs},
                             {first + rotated + still, still}});
  }
  return runs;
}

}  // namespace

HeadRope::HeadRope(WeightLoader& loader, const RopeSpec& spec, int head_size, int heads,
                   StoredProjection& stored, Norms norms)
    : pairing_(spec.pairing), eps_(loader.spec().norm_eps) {
  RopeTable table = rope_table(spec.settings);
  if (const int rotated = spec.settings.head_size; rotated < head_size) {
    // Only the channels that turn take the magnitude.
    const float magnitude = std::exchange(table.magnitude, 1.0F);
    const bool halves = pairing_ == RopePairing::Halves;
    for (std::vector<float>* norm : {&norms.q, &norms.k}) {
      for (int j = 0; j < rotated; ++j) (*norm)[j] *= magnitude;
      if (halves) *norm = reordered(*norm, spread_pairs(1, head_size, rotated));
    }
    if (halves) stored.reorder(spread_pairs(heads, head_size, rotated));
  }
  table.frequencies.resize(head_size / 2);
  frequencies_ = loader.upload_once(table.frequencies);
  magnitude_ = table.magnitude;
  q_norm_ = loader.upload(norms.q);
  k_norm_ = loader.upload(norms.k);
}

}  // namespace packdot
