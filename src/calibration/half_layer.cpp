#include "calibration/half_layer.h"

#include <numeric>

#include "families/tensor_table.h"
#include "io/recipe.h"
#include "models/tensor_index.h"
#include "packdot/host.h"
#include "runtime/single_pass_cache.h"
#include "runtime/transfer.h"

namespace packdot::calibration {
namespace {

/// One sequence from its start, of which nothing is kept.
class ChunkPass final : public ForwardPass {
 public:
  explicit ChunkPass(const Subject& subject)
      : device_(subject.products.device()),
        cache_(device_, subject.chunk_length, subject.spec.kv_heads, subject.spec.head_size),
        starts_(to_device(device_, std::vector{0, static_cast<int32_t>(subject.chunk_length)})),
        no_slot_(to_device(device_, std::vector{-1})) {
    std::vector<int32_t> positions(subject.chunk_length);
    std::iota(positions.begin(), positions.end(), 0);
    positions_ = to_device(device_, positions);
  }

  void attend(ProgramBuilder& builder, AttentionCall call) override {
    attend_in_one_pass(builder, cache_, positions_, call);
  }

  void recur(ProgramBuilder& builder, int /*layer*/, DeltaNet op) override {
    states_ = device_.allocate(DType::F32, 1, delta_state_floats(op.b.cols, op.norm.weight.cols));
    op.query_starts = starts_;
    op.states = states_;
    op.sources = op.targets = no_slot_;
    builder.add(op);
  }

 private:
  const Device& device_;
  SinglePassCache cache_;
  Buffer starts_;
  Buffer no_slot_;
  Buffer positions_;
  Buffer states_;
};

bool adds_to_stream(TensorRole role) {
  using enum TensorRole;
  return role == AttentionOutput || role == DeltaOutput || role == Down || role == ExpertDowns ||
         role == SharedDown;
}

}  // namespace

Floats Subject::embed(const PackedMatrix& table, std::span<const Token> tokens) const {
  const std::vector<int64_t> rows(tokens.begin(), tokens.end());
  return floats_of(gather_rows(table, rows)) * spec.embedding_scale;
}

Floats Subject::normalize(const ConstFloatsRef& stream, const std::string& gains) const {
  const Eigen::RowVectorXf gain = floats_of(read(gains));
  Floats normed(stream.rows(), stream.cols());
  parallel_for(stream.rows(), 256, products.threads(), [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      const float mean_square = stream.row(row).squaredNorm() / static_cast<float>(stream.cols());
      normed.row(row) = stream.row(row).cwiseProduct(gain) / std::sqrt(mean_square + spec.norm_eps);
    }
  });
  return normed;
}

HalfLayer::HalfLayer(const Subject& subject, int index)
    : subject_(subject),
      layer_(index / 2),
      is_mixer_(index % 2 == 0),
      norm_(weight_name(is_mixer_ ? TensorRole::AttentionNorm : subject.spec.feed_forward_norm,
                        layer_)) {
  for (const TensorSpec& tensor : tensor_table(subject.spec)) {
    const std::string name = weight_name(tensor.role, tensor.layer);
    if (tensor.layer != layer_ || is_mixer_ != (tensor.role < TensorRole::FeedForwardNorm) ||
        !is_quantised(*subject.checkpoint.find(name))) {
      continue;
    }
    (adds_to_stream(tensor.role) ? outputs_ : inputs_).push_back(name);
    weights_[name] = subject.products.quick(subject.read(name));
  }
}

const ExpertsSpec* HalfLayer::experts() const {
  return is_mixer_ ? nullptr
                   : std::get_if<ExpertsSpec>(&subject_.spec.layer_specs[layer_].feed_forward);
}

void HalfLayer::replace(const Weights& some) {
  for (const auto& [name, matrix] : some) weights_.at(name) = matrix;
  block_ = {};
}

const HalfLayer::Block& HalfLayer::loaded() {
  if (block_.index() != 0) return block_;
  Checkpoint view = {.tensors = subject_.checkpoint.tensors};
  for (CheckpointTensor& tensor : view.tensors) {
    if (const auto own = weights_.find(tensor.name); own != weights_.end()) {
      tensor.read = [own] { return own->second; };
      tensor.read_sorted = {};
    }
  }
  WeightLoader loader(view, subject_.spec, subject_.products.device());
  const auto& [mixer, feed_forward] = subject_.spec.layer_specs[layer_];
  if (experts() != nullptr) {
    block_ = ExpertsBlock(loader, layer_, *experts(), subject_.chunk_length);
  } else if (!is_mixer_) {
    block_ = MlpBlock(loader, layer_);
  } else if (const auto* attention = std::get_if<AttentionSpec>(&mixer)) {
    block_ = AttentionBlock(loader, layer_, *attention);
  } else {
    block_ = DeltaNetBlock(loader, layer_, std::get<DeltaNetSpec>(mixer));
  }
  return block_;
}

void HalfLayer::for_each_chunk(const ConstFloatsRef& from, const Tensor& in, std::vector<Op> ops,
                               const std::function<void(int64_t)>& after) const {
  const Device& device = subject_.products.device();
  const Program program = device.record(std::move(ops));
  for (int64_t first = 0; first < from.rows(); first += in.rows) {
    upload(device, in, from.middleRows(first, in.rows));
    program.run();
    after(first);
  }
}

void HalfLayer::run(FloatsRef stream, Floats* hidden) {
  const Device& device = subject_.products.device();
  ProgramBuilder builder(device, subject_.chunk_length);
  ChunkPass pass(subject_);
  const Tensor x = builder.temporary(subject_.chunk_length, stream.cols());
  Tensor tapped;
  const auto finish = [&](const auto& block, const Tensor& mixed) {
    if (hidden != nullptr) {
      tapped = builder.temporary(mixed.rows, mixed.cols);
      builder.add(WeightedSum{mixed, tapped});
      hidden->resize(stream.rows(), mixed.cols);
    }
    block.add_output(builder, mixed, {x});
  };
  std::visit(
      [&](const auto& block) {
        if constexpr (requires { block.mix(builder, pass, x, true); }) {
          finish(block, block.mix(builder, pass, x, true));
        } else if constexpr (requires { block.hidden(builder, x); }) {
          finish(block, block.hidden(builder, x));
        } else if constexpr (requires { block.add(builder, x, {x}); }) {
          block.add(builder, x, {x});
        }
      },
      loaded());
  for_each_chunk(stream, x, builder.ops(), [&](int64_t first) {
    download(device, x, stream.middleRows(first, x.rows));
    if (tapped) download(device, tapped, hidden->middleRows(first, x.rows));
  });
}

void HalfLayer::add_output(FloatsRef stream, const Floats& hidden) {
  const Device& device = subject_.products.device();
  ProgramBuilder builder(device, subject_.chunk_length);
  const Tensor mixed = builder.temporary(subject_.chunk_length, hidden.cols());
  const Tensor y = builder.temporary(mixed.rows, stream.cols());
  std::visit(
      [&](const auto& block) {
        if constexpr (requires { block.output_gain(); }) block.add_output(builder, mixed, {y});
      },
      loaded());
  // The product adds to y, which therefore gets the stream of the next chunk.
  upload(device, y, stream.topRows(y.rows));
  for_each_chunk(hidden, mixed, builder.ops(), [&](int64_t first) {
    download(device, y, stream.middleRows(first, y.rows));
    if (first + y.rows < stream.rows())
      upload(device, y, stream.middleRows(first + y.rows, y.rows));
  });
}

float HalfLayer::output_gain() {
  return std::visit(
      [](const auto& block) {
        if constexpr (requires { block.output_gain(); }) return block.output_gain();
        return 1.0F;
      },
      loaded());
}

HalfLayer::Choices HalfLayer::choose(const Floats& stream) {
  const Device& device = subject_.products.device();
  ProgramBuilder builder(device, subject_.chunk_length);
  const Route route = std::get<ExpertsBlock>(loaded()).route(
      builder, builder.temporary(subject_.chunk_length, stream.cols()));
  Choices choices;
  choices.experts.resize(stream.rows(), route.experts.cols);
  choices.shares.resize(stream.rows(), route.experts.cols);
  for_each_chunk(stream, route.x, {route}, [&](int64_t first) {
    device.download(route.experts,
                    std::as_writable_bytes(std::span(choices.experts.row(first).data(),
                                                     route.x.rows * route.experts.cols)));
    download(device, route.shares, choices.shares.middleRows(first, route.x.rows));
  });
  return choices;
}

}  // namespace packdot::calibration
