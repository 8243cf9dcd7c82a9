#include "calibration/sensitivity.h"

#include "calibration/predictions.h"
#include "calibration/stage.h"
#include "families/tensor_table.h"
#include "formats/group_rounder.h"
#include "io/recipe.h"

namespace packdot::calibration {
namespace {

using enum Format;

std::vector<std::vector<std::string>> units_of(const Stage& stage,
                                               const std::set<std::string>& kept) {
  using enum TensorRole;
  std::vector<std::vector<std::string>> units;
  if (const std::string table = weight_name(LayerEmbeddings); stage.weights().contains(table))
    units.push_back({table});
  for (const Product& product : stage.products()) {
    for (const auto* names : {&product.inputs, &product.outputs}) {
      for (const std::string& name : *names) {
        const TensorRole role = role_named(name)->role;
        if (role != Up && role != ExpertUps && role != SharedUp) units.emplace_back();
        if (!kept.contains(name)) units.back().push_back(name);
      }
    }
  }
  std::erase_if(units, [](const auto& names) { return names.empty(); });
  return units;
}

class Survey {
 public:
  Survey(const Subject& subject, const std::set<std::string>& kept, Importance importance,
         bool learn)
      : subject_(subject), kept_(kept), importance_(std::move(importance)), learn_(learn) {}

  std::vector<Unit> run(const Progress& progress) && {
    const std::string embedding = weight_name(TensorRole::Embedding);
    const std::string head = subject_.spec.tied ? embedding : weight_name(TensorRole::Head);
    exact_ = subject_.embed(subject_.read(embedding));
    jostled_ = jostled(exact_);
    Probe& first = add_probe({embedding}, 0);
    const PackedMatrix coarse_table = coarse(embedding, first.unit.formats[0]);
    first.stream = subject_.embed(coarse_table);

    const std::vector<Part> parts = parts_of(subject_.spec);
    const int stages = static_cast<int>(parts.size());
    for (int index = 0; index < stages; ++index) {
      subject_.report(progress, index, stages);
      advance(parts[index], index);
    }

    const PackedMatrix quick_head = subject_.products.quick(subject_.read(head));
    // The first tokens of each chunk have no context to speak of.
    const Predictions expected(subject_, subject_.chunk_length / 8, exact_, quick_head);
    if (!subject_.spec.tied) add_probe({head}, stages).stream = exact_;
    const double drift = expected.divergence(jostled_, quick_head);
    std::vector<Unit> units;
    for (Probe& probe : probes_) {
      const bool is_head = probe.unit.names[0] == head;
      const double measured = expected.divergence(
          probe.stream, !is_head             ? quick_head
                        : subject_.spec.tied ? coarse_table
                                             : coarse(head, probe.unit.formats[0]));
      const double own =
          beyond_drift(measured, drift, 1 - static_cast<double>(probe.start) / stages);
      for (double& loss : probe.unit.losses) loss *= own;
      units.push_back(std::move(probe.unit));
    }
    subject_.report_end(progress);
    return units;
  }

 private:
  struct Probe {
    Unit unit;  ///< with losses as shares of the probe's
    int start;  ///< the stage
    Stream stream;
  };

  /// Errors of 4 bits would drown in the noise, so a probe's are made as large as those of 2.
  static float boost(Format narrowest) { return narrowest == IQ4_NL ? 4 : 1; }

  PackedMatrix round(const PackedMatrix& weights, std::span<const float> columns,
                     Format format) const {
    const int threads = subject_.products.threads();
    return columns.empty() ? quantize(weights, format, {.threads = threads})
                           : quantize_weighted(weights, format, columns, threads);
  }

  PackedMatrix coarse(const std::string& name, Format format) const {
    const PackedMatrix weights = subject_.read(name);
    PackedMatrix rounded = round(weights, importance_.of(name), format);
    if (boost(format) == 1) return subject_.products.quick(rounded);
    const Floats boosted =
        boost(format) * floats_of(rounded) - (boost(format) - 1) * floats_of(weights);
    return subject_.products.quick(as_matrix(boosted));
  }

  /// Adds the weighted squared error of some of its rows in each format.
  void add_errors(const std::string& name, Unit& unit) const {
    constexpr int64_t kSampleRows = 128;
    const PackedMatrix weights = subject_.read(name);
    const std::span<const float> all = importance_.of(name);
    std::vector<int64_t> rows(std::min(weights.rows, kSampleRows));
    Floats columns = Floats::Ones(std::ssize(rows), weights.cols);
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      rows[i] = i * weights.rows / std::ssize(rows);
      if (all.empty()) continue;
      const int64_t expert = rows[i] * (std::ssize(all) / weights.cols) / weights.rows;
      std::copy_n(&all[expert * weights.cols], weights.cols, columns.row(i).data());
    }
    const PackedMatrix sample = gather_rows(weights, rows);
    for (size_t f = 0; f < unit.formats.size(); ++f) {
      const PackedMatrix rounded = round(
          sample, std::span(columns.data(), all.empty() ? 0 : columns.size()), unit.formats[f]);
      unit.losses[f] +=
          ((floats_of(rounded) - floats_of(sample)).array().square() * columns.array()).sum();
    }
  }

  Probe& add_probe(const std::vector<std::string>& names, int start) {
    Unit unit = {names, formats_for(subject_.checkpoint.find(names[0])->shape.back())};
    unit.losses.resize(unit.formats.size());
    for (const std::string& name : names) add_errors(name, unit);
    const double probed = unit.losses[0] * std::pow(boost(unit.formats[0]), 2);
    for (double& loss : unit.losses) loss = probed > 0 ? loss / probed : 0;
    return probes_.emplace_back(Probe{std::move(unit), start});
  }

  void learn(const std::vector<std::string>& names, const Floats& x, int heads) {
    const Eigen::RowVectorXf squares = x.colwise().squaredNorm();
    for (const std::string& name : names)
      importance_.set(name, {squares.begin(), squares.end()}, squares.size() / heads);
  }

  void run_exact(Stage& stage) {
    const std::vector<Product>& products = stage.products();
    std::vector<Floats> inputs(learn_ ? products.size() : 0);
    std::vector<Stage::Tap> taps(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) taps[i] = {i, &inputs[i]};
    stage.run(exact_, taps);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (products[i].inputs.empty()) {
        learn(products[i].outputs,
              exact_.residual.rowwise().norm().cwiseInverse().asDiagonal() * inputs[i], 1);
      } else {
        learn(products[i].inputs, inputs[i], products[i].heads);
      }
    }
  }

  void advance(Part part, int index) {
    Stage stage(subject_, part);
    const Stream before = exact_;
    run_exact(stage);
    stage.run(jostled_);
    for (Probe& probe : probes_) stage.run(probe.stream);
    const Weights stored = stage.weights();
    for (const std::vector<std::string>& names : units_of(stage, kept_)) {
      Probe& probe = add_probe(names, index);
      stage.replace(stored);
      for (const std::string& name : names)
        stage.replace({{name, coarse(name, probe.unit.formats[0])}});
      probe.stream = before;
      stage.run(probe.stream);
    }
  }

  const Subject& subject_;
  const std::set<std::string>& kept_;
  Importance importance_;
  bool learn_;
  Stream exact_;
  Stream jostled_;
  std::vector<Probe> probes_;
};

}  // namespace

std::vector<Format> formats_for(int64_t cols) {
  if (cols % kSuperGroup == 0) return {Q2_K, Q3_K, IQ4_XS, Q4_K, Q5_K, Q6_K, Q8_0};
  if (cols % 32 == 0) return {IQ4_NL, Q4_1, Q5_0, Q5_1, Q8_0};
  return {F16};
}

std::vector<Unit> measure_units(const Subject& subject, const std::set<std::string>& kept,
                                Importance importance, bool learn, const Progress& progress) {
  return Survey(subject, kept, std::move(importance), learn).run(progress);
}

}  // namespace packdot::calibration
