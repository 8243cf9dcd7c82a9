#include "models/blocks/index.h"

#include <cmath>

#include "families/tensor_table.h"
#include "formats/quantizers.h"
#include "models/cache_scale.h"

namespace packdot {
namespace {

/// A power of two with which no key can overflow f16, whatever the input. An overflow would change
/// the choice of blocks, and raise no error.
float safe_scale(const WeightLoader& loader, int layer, const PackedMatrix& keys) {
  constexpr double kMost = 0x1p15;
  const TensorRole norm =
      loader.spec().streams.count > 1 ? TensorRole::MixerStreamNorm : TensorRole::AttentionNorm;
  const double bound = std::sqrt(static_cast<double>(keys.cols)) *
                       largest_magnitude(loader.floats(norm, layer)) *
                       largest_magnitude(output_sizes(keys, keys.rows, {}, 1));
  return bound > kMost ? static_cast<float>(std::exp2(std::floor(std::log2(kMost / bound)))) : 1;
}

}  // namespace

IndexBlock::IndexBlock(WeightLoader& loader, int layer, const IndexSpec& spec, const RopeSpec& rope)
    : head_size_(spec.head_size) {
  StoredProjection heads = loader.read(layer, {TensorRole::IndexQuery, TensorRole::IndexKey},
                                       loader.input_norm(TensorRole::AttentionNorm, layer));
  if (spec.pooled > 0) raw_scale_ = safe_scale(loader, layer, heads.parts.back());
  heads.scale(1, raw_scale_);
  // Only the order of the scores matters, so both can be brought to where f16 and FP4 hold them.
  HeadRope::Norms norms = {loader.floats(TensorRole::IndexQueryNorm, layer),
                           loader.floats(TensorRole::IndexKeyNorm, layer)};
  for (std::vector<float>* norm : {&norms.q, &norms.k}) {
    int exponent = 0;
    std::frexp(largest_magnitude(*norm), &exponent);
    for (float& weight : *norm) weight = std::ldexp(weight, 4 - exponent);
  }
  rope_ = HeadRope(loader, rope, spec.head_size, spec.heads + 1, heads, std::move(norms));
  heads_ = loader.upload(std::move(heads));
}

QkNormRope IndexBlock::project(ProgramBuilder& builder, const Tensor& x) const {
  const Tensor all = builder.temporary(x.rows, heads_.rows());
  const int64_t queries = all.cols - head_size_;
  heads_.add(builder, x, all);
  QkNormRope rope = rope_.op(all.slice_cols(0, queries), all.slice_cols(queries, head_size_));
  rope.k_norm.eps *= raw_scale_ * raw_scale_;
  return rope;
}

}  // namespace packdot
