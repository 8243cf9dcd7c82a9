#include "calibration/subject.h"

#include "families/tensor_table.h"
#include "io/tokenizer_keys.h"
#include "models/ngram_table.h"
#include "packdot/host.h"
#include "packdot/tokenizer.h"

namespace packdot::calibration {
namespace {

PackedMatrix rows_of_tokens(const PackedMatrix& table, std::span<const Token> tokens) {
  return gather_rows(table, std::vector<int64_t>(tokens.begin(), tokens.end()));
}

PackedMatrix rows_of_ngrams(const Subject& subject) {
  const NgramSpec& spec = subject.spec.ngrams;
  const NgramTable table(subject.checkpoint, spec);
  const int64_t count = std::ssize(subject.tokens), length = subject.chunk_length;
  std::vector<float> values(count * spec.width());
  for (int64_t first = 0; first < count; first += length) {
    table.look_up(std::span(subject.tokens).subspan(first, length),
                  std::span(values).subspan(first * spec.width(), length * spec.width()));
  }
  return quantize(values, count * spec.heads(), spec.row_width, Format::F32);
}

void report_share(const Checkpoint& model, const Progress& progress, double share) {
  uint64_t total = 0;
  for (const CheckpointTensor& tensor : model.tensors) total += tensor.nbytes;
  if (progress)
    progress("the model", static_cast<uint64_t>(static_cast<double>(total) * share), total);
}

}  // namespace

SubjectText Subject::tokenize(std::string_view text) const {
  check(spec.rotation.size == 0, "a model with rotated weights cannot be calibrated");
  tokenizer_keys::check_has_tokenizer(checkpoint.metadata);
  const Tokenizer tokenizer(checkpoint.metadata);
  return {tokenizer.encode(text, {.start = true}), tokenizer.start_token()};
}

void Subject::take_chunks(const SubjectText& text, int64_t length, int64_t most) {
  chunk_length = std::min<int64_t>({length, most, std::ssize(text.tokens)});
  const int64_t all = std::ssize(text.tokens) / chunk_length;
  const int64_t count = std::min(all, most / chunk_length);
  tokens.clear();
  for (int64_t i = 0; i < count; ++i) {
    const auto first = text.tokens.begin() + (2 * i + 1) * all / (2 * count) * chunk_length;
    tokens.insert(tokens.end(), first, first + chunk_length);
    if (text.start) tokens[i * chunk_length] = *text.start;
  }
}

void Subject::report(const Progress& progress, int stage, int stages) const {
  report_share(checkpoint, progress, std::pow(stage / (stages + 4.0), 2));
}

void Subject::report_end(const Progress& progress) const { report_share(checkpoint, progress, 1); }

PackedMatrix Subject::read(const std::string& name) const {
  if (name != weight_name(TensorRole::LayerEmbeddings)) return checkpoint.find(name)->read();
  return spec.ngrams.layer >= 0 ? rows_of_ngrams(*this)
                                : rows_of_tokens(checkpoint.find(name)->read(), tokens);
}

Stream Subject::embed(const PackedMatrix& table) const {
  const Floats embedded = floats_of(rows_of_tokens(table, tokens)) * spec.embedding_scale;
  return {embedded.replicate(1, spec.streams.count)};
}

Floats Subject::head_input(Floats residual) const {
  if (spec.streams.count == 1) {
    normalize_rows(residual, dequantize(read(weight_name(TensorRole::OutputNorm))), spec.norm_eps,
                   products.threads());
  }
  return residual;
}

Floats Subject::logits(Floats residual, const PackedMatrix& head) const {
  Floats all = products.multiply(head_input(std::move(residual)) * spec.logit_scale, {&head, 1});
  if (spec.logit_cap > 0) all = spec.logit_cap * (all.array() / spec.logit_cap).tanh();
  return all;
}

int64_t chunk_length_for(const ModelSpec& spec, int64_t wanted) {
  const auto keep_within = [&](int64_t limit) {
    if (limit > 0) wanted = std::min(wanted, limit);
  };
  keep_within(spec.trained_context);
  keep_within(spec.unplaced_window);
  for (const LayerSpec& layer : spec.layer_specs) {
    const auto* attention = std::get_if<AttentionSpec>(&layer.mixer);
    if (attention != nullptr && attention->index.heads > 0) keep_within(attention->index.budget());
  }
  return wanted;
}

void normalize_rows(Floats& x, std::span<const float> gains, float eps, int threads) {
  const Eigen::Map<const Eigen::RowVectorXf> gain(gains.data(), std::ssize(gains));
  parallel_for(x.rows(), 256, threads, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      const float mean_square = x.row(row).squaredNorm() / static_cast<float>(x.cols());
      x.row(row) = x.row(row).cwiseProduct(gain) / std::sqrt(mean_square + eps);
    }
  });
}

}  // namespace packdot::calibration
