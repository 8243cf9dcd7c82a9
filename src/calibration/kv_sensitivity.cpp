#include "calibration/kv_sensitivity.h"

#include <algorithm>

#include "calibration/predictions.h"
#include "calibration/stage.h"
#include "families/tensor_table.h"
#include "packdot/kv_cache.h"

namespace packdot::calibration {
namespace {

int64_t readers_of(const ModelSpec& spec, int layer) {
  return 1 + std::ranges::count_if(spec.layer_specs, [&](const LayerSpec& other) {
           const auto* attention = std::get_if<AttentionSpec>(&other.mixer);
           return attention != nullptr && attention->cache_of == layer;
         });
}

/// The attention of one chunk, on the cache that a running model would have with `options`.
void attend_with(const Device& device, const KvOptions& options, const KvAppend& append,
                 const Attention& exact, const Tensor& y) {
  const auto tokens = static_cast<int>(exact.q.rows);
  const auto head_size = static_cast<int>(exact.cache.head_size());
  KvCache cache(device,
                {1, static_cast<int>(exact.q.cols / head_size), exact.cache.kv_heads, head_size,
                 tokens, 1, tokens},
                options);
  cache.advance({&tokens, 1});
  std::vector<Op> ops = cache.ops({0, exact.q, append.k, append.v, y, exact.scale});
  auto& attention = std::get<Attention>(ops.back());
  attention.window = exact.window;
  attention.sinks = exact.sinks;
  for (const Op& op : ops) device.run(op);
  device.synchronize();
}

/// A head that idles on one text may matter on the next, where 2 bits would cost far more than
/// they have saved. So a part of each head's loss is taken from the mean of all.
void shrink_to_mean(std::vector<LayerLosses>& all) {
  constexpr double kShrinkage = 0.25;
  for (const Side side : {kKeySide, kValueSide}) {
    Eigen::VectorXd sum = Eigen::VectorXd::Zero(std::ssize(kv_candidates(side)));
    double heads = 0;
    for (const LayerLosses& layer : all) {
      sum += layer.sides[side].rowwise().sum();
      heads += static_cast<double>(layer.sides[side].cols());
    }
    for (LayerLosses& layer : all) {
      layer.sides[side] *= 1 - kShrinkage;
      layer.sides[side].colwise() += kShrinkage / heads * sum;
    }
  }
}

class KvSurvey {
 public:
  KvSurvey(const Subject& subject, const KvSearchOptions& options)
      : subject_(subject),
        device_(subject.products.device()),
        options_(options),
        unscored_(subject.chunk_length / 2) {}

  std::vector<LayerLosses> run() && {
    const std::string embedding = weight_name(TensorRole::Embedding);
    exact_ = subject_.embed(subject_.read(embedding));
    jostled_ = jostled(exact_);
    const std::vector<Part> parts = parts_of(subject_.spec);
    const int stages = static_cast<int>(parts.size());
    for (int index = 0; index < stages; ++index) {
      subject_.report(options_.progress, index, stages);
      advance(parts[index], index);
    }

    const PackedMatrix head = subject_.products.quick(
        subject_.read(subject_.spec.tied ? embedding : weight_name(TensorRole::Head)));
    const Predictions expected(subject_, unscored_, exact_, head);
    const double drift = expected.divergence(jostled_, head);
    std::vector<LayerLosses> all;
    for (Probe& probe : probes_) {
      const double loss = beyond_drift(expected.divergence(probe.stream, head), drift,
                                       1 - static_cast<double>(probe.start) / stages);
      // Layers that borrow the cache have read the exact one in the probe.
      const auto readers = static_cast<double>(readers_of(subject_.spec, probe.losses.layer));
      for (Eigen::MatrixXd& side : probe.losses.sides)
        side *= probe.error > 0 ? readers * loss / probe.error : 0;
      all.push_back(std::move(probe.losses));
    }
    shrink_to_mean(all);
    subject_.report_end(options_.progress);
    return all;
  }

 private:
  struct Probe {
    LayerLosses losses;  ///< squared errors, until the end
    double error;        ///< of the probe's own attention
    int start;           ///< the stage
    Stream stream;
  };

  /// It is coarse, so that its loss stands out from the drift.
  KvOptions probe_options() const {
    const PageFormat coarse = kv_candidates(kValueSide).front();
    return {.keys = coarse, .values = coarse, .sink = options_.sink};
  }

  /// How much each of the attention's outputs moves the residual stream.
  static Eigen::RowVectorXf gains_of(const Stage& stage, int64_t outputs) {
    const auto found =
        stage.weights().find(weight_name(TensorRole::AttentionOutput, stage.part().layer));
    if (found == stage.weights().end() || found->second.cols != outputs)
      return Eigen::RowVectorXf::Ones(outputs);
    return floats_of(found->second).colwise().squaredNorm();
  }

  void add_errors(const Stage& stage, const KvAppend& append, const Attention& attention,
                  Probe& probe) const {
    const Buffer y = device_.allocate(DType::F32, attention.y.rows, attention.y.cols);
    const auto outputs = [&](const KvOptions& options) -> Floats {
      attend_with(device_, options, append, attention, y);
      Floats all(attention.y.rows, attention.y.cols);
      download(device_, y, all);
      return all.bottomRows(all.rows() - unscored_);
    };
    const Floats expected = outputs({});
    const Eigen::RowVectorXf gains = gains_of(stage, expected.cols());
    const auto errors_by_head = [&](const KvOptions& options) -> Eigen::RowVectorXd {
      const Eigen::RowVectorXf columns =
          (outputs(options) - expected).colwise().squaredNorm().cwiseProduct(gains);
      return columns.reshaped(Eigen::AutoSize, attention.cache.kv_heads)
          .cast<double>()
          .colwise()
          .sum();
    };
    probe.error += errors_by_head(probe_options()).sum();
    for (const Side side : {kKeySide, kValueSide}) {
      const std::vector<PageFormat> candidates = kv_candidates(side);
      // The last is f16, which has no error.
      for (int64_t i = 0; i + 1 < std::ssize(candidates); ++i) {
        KvOptions options = {.window = options_.window, .sink = options_.sink};
        (side == kKeySide ? options.keys : options.values) = candidates[i];
        probe.losses.sides[side].row(i) += errors_by_head(options);
      }
    }
  }

  void advance(Part part, int index) {
    Stage stage(subject_, part);
    stage.run(jostled_);
    for (Probe& probe : probes_) stage.run(probe.stream);
    if (const AttentionSpec* const spec =
            part.kind == Part::Kind::Mixer ? own_cache_of(subject_.spec, part.layer) : nullptr) {
      Probe& probe = probes_.emplace_back(Probe{{part.layer}, 0, index, exact_});
      for (const Side side : {kKeySide, kValueSide})
        probe.losses.sides[side].setZero(std::ssize(kv_candidates(side)), spec->kv_heads);
      stage.run(probe.stream, {}, [&](const KvAppend& append, const Attention& attention) {
        add_errors(stage, append, attention, probe);
        attend_with(device_, probe_options(), append, attention, attention.y);
      });
    }
    stage.run(exact_);
  }

  const Subject& subject_;
  const Device& device_;
  const KvSearchOptions& options_;
  int64_t unscored_;  ///< the first tokens of a chunk, which read few compressed pages
  Stream exact_;
  Stream jostled_;
  std::vector<Probe> probes_;
};

}  // namespace

const AttentionSpec* own_cache_of(const ModelSpec& spec, int layer) {
  const auto* attention = std::get_if<AttentionSpec>(&spec.layer_specs[layer].mixer);
  return attention != nullptr && attention->cache_of < 0 ? attention : nullptr;
}

std::vector<PageFormat> kv_candidates(Side side) {
  std::vector<PageFormat> formats;
  for (const int bits : {2, 3, 4, 8}) {
    formats.push_back(
        {.mode = PageMode::Affine, .bits = bits, .group = 64, .per_channel = side == kKeySide});
  }
  formats.emplace_back();
  return formats;
}

std::vector<LayerLosses> measure_kv_losses(const Subject& subject, const KvSearchOptions& options) {
  return KvSurvey(subject, options).run();
}

}  // namespace packdot::calibration
