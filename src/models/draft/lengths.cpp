#include "models/draft/lengths.h"

#include <algorithm>

#include "io/input_file.h"

namespace packdot {
namespace {

/// The bytes that a device could read in the time of a step. On a GPU, a layer also takes as long
/// to start its kernels as to read 32 MB.
double step_bytes(const Decoder& model, size_t weights, int layers) {
  constexpr double kLayerLatency = 32e6, kShareBesidesExperts = 0.05;
  const ModelSpec& spec = model.spec();
  const double read =
      spec.experts > 0 ? kShareBesidesExperts + 1.0 * spec.chosen_experts / spec.experts : 1;
  return read * static_cast<double>(weights) +
         (model.device().queues_downloads() ? kLayerLatency * layers : 0);
}

double step_bytes(const Decoder& model) {
  return step_bytes(model, model.weight_bytes(), model.spec().layers);
}

double bits_per_weight(const Decoder& model) {
  int64_t weights = 0;
  for (const TensorSpec& tensor : tensor_table(model.spec()))
    weights += element_count(tensor.shape);
  return 8 * static_cast<double>(model.weight_bytes()) / static_cast<double>(weights);
}

/// A row's arithmetic weighs more beside fewer bytes to read, and a GPU has more of it to spare.
/// With experts, each row also reads more of them.
double row_cost(const Decoder& model, bool gpu) {
  if (model.spec().experts > 0) return gpu ? 0.3 : 0.6;
  const double bits = bits_per_weight(model);
  return gpu ? std::clamp(0.25 / bits, 0.04, 0.15) : std::clamp(1 / bits, 0.2, 0.6);
}

}  // namespace

/// The figures err towards drafting too little. A GPU idles while the host waits for the tokens.
DraftCosts DraftCosts::of(const Decoder& model, const Decoder* drafter) {
  const bool gpu = model.device().queues_downloads();
  const double step = step_bytes(model);
  DraftCosts costs = {.pass = gpu ? 0.25 : 0.05, .row = row_cost(model, gpu)};
  costs.key = static_cast<double>(model.cache().bytes_per_token()) / step;
  costs.key_again = (gpu ? 0.25 : 0.6) * costs.key;
  if (drafter != nullptr) {
    // The head's input and output take about as many kernels as its layer.
    costs.drafter_step =
        (drafter == &model ? step_bytes(model, model.mtp_step_bytes(), 3) : step_bytes(*drafter)) /
        step;
  }
  costs.padded = [device = model.device()](int64_t rows) { return device.batch_bucket(rows); };
  return costs;
}

std::vector<int64_t> best_lengths(std::span<const DraftOffer> offers, const DraftCosts& costs,
                                  int64_t room) {
  struct Draft {
    double gain;  ///< the chance that it and all before it are accepted
    size_t offer;
    int64_t depth;
  };
  const int64_t sequences = std::ssize(offers);
  const auto time_of = [&](int64_t rows) {
    return 1 + costs.row * static_cast<double>(costs.padded(rows) - 1);
  };
  double tokens = static_cast<double>(sequences), attention = 0;
  for (const DraftOffer& offer : offers)
    attention += costs.key * static_cast<double>(offer.cached_tokens);
  double best_rate = tokens / (time_of(sequences) + attention);

  std::vector<Draft> drafts;
  for (size_t i = 0; i < offers.size(); ++i) {
    double gain = 1;
    for (int64_t depth = 0; depth < std::ssize(offers[i].chances); ++depth) {
      gain *= offers[i].chances[depth];
      if (gain <= best_rate * costs.row) break;
      drafts.push_back({gain, i, depth});
    }
  }
  std::ranges::stable_sort(drafts, std::greater(), &Draft::gain);

  int64_t best_count = 0, steps = 0, stepped_rows = 0;
  for (int64_t count = 1; count <= std::min<int64_t>(room, std::ssize(drafts)); ++count) {
    const auto [gain, offer, depth] = drafts[count - 1];
    tokens += gain;
    attention += costs.key_again * static_cast<double>(offers[offer].cached_tokens);
    if (offers[offer].takes_steps) steps = std::max(steps, depth + 1), ++stepped_rows;
    const double drafting =
        costs.drafter_step *
        (static_cast<double>(steps) + costs.row * static_cast<double>(stepped_rows - steps));
    const double rate = tokens / (time_of(sequences + count) + attention + costs.pass + drafting);
    if (rate > best_rate) best_rate = rate, best_count = count;
  }
  std::vector<int64_t> lengths(offers.size());
  for (const Draft& draft : std::span(drafts).first(best_count)) ++lengths[draft.offer];
  return lengths;
}

std::vector<int64_t> equal_lengths(std::span<const DraftOffer> offers, int64_t length,
                                   int64_t room) {
  std::vector<int64_t> lengths;
  for (const DraftOffer& offer : offers)
    room -= lengths.emplace_back(std::min<int64_t>({length, std::ssize(offer.chances), room}));
  return lengths;
}

}  // namespace packdot
