#include "models/decoder.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/check.h"
#include "core/math.h"

namespace packdot {
namespace {

/// A pass that predicts every token is cut short rather than have more logits than this.
constexpr int64_t kMostLogits = int64_t{32} << 20;

PassSize capacity_for(const ModelOptions& options, int vocabulary) {
  const int64_t tokens =
      std::min<int64_t>(options.batch_tokens, int64_t{options.context} * options.sequences);
  const int64_t sequences = std::min<int64_t>(options.sequences, tokens);
  const auto affordable = static_cast<int64_t>(std::bit_floor<uint64_t>(kMostLogits / vocabulary));
  return {tokens, sequences, std::clamp(affordable, sequences, tokens)};
}

/// The first rows of an F32 buffer, or of as many narrower elements.
Tensor view(const Tensor& buffer, int64_t rows, DType type = DType::F32) {
  return {buffer.memory, type, rows, buffer.cols};
}

/// Makes `op` add to its output.
Linear added(Linear op) {
  op.residual = op.y;
  return op;
}

template <class T>
std::span<T> download_more(const Device& device, const Tensor& from, std::vector<T>& out) {
  const size_t count = from.rows * from.cols;
  out.resize(out.size() + count);
  const std::span<T> added = std::span(out).last(count);
  device.download(from, std::as_writable_bytes(added));
  return added;
}

void check_finite(std::span<const float> logits) {
  // Only an exponent of all ones carries into the top bit. Unlike isfinite, this vectorises.
  uint32_t carries = 0;
  for (const float logit : logits) {
    carries |= (std::bit_cast<uint32_t>(logit) & 0x7F800000U) + 0x00800000U;
  }
  check(carries >> 31 == 0, "the logits are not finite: the model's weights are probably corrupt");
}

}  // namespace

/// The index operands of a pass, side by side so that one upload serves them all.
struct Decoder::Indices {
  static int64_t size(const PassSize& rows, int64_t table_pages) {
    return 3 * rows.tokens + rows.predictions + (2 + table_pages) * rows.sequences + 1;
  }

  Indices(const Tensor& all, const PassSize& rows, int64_t table_pages) {
    int64_t used = 0;
    const auto take = [&](int64_t count) {
      used += count;
      return all.slice_cols(used - count, count);
    };
    ids = take(rows.tokens);
    positions = take(rows.tokens);
    slots = take(rows.tokens);
    picks = take(rows.predictions);
    starts = take(rows.sequences + 1);
    lengths = take(rows.sequences);
    const Tensor flat = take(rows.sequences * table_pages);
    table = {flat.memory, DType::I32, rows.sequences, table_pages, table_pages, flat.offset};
  }

  Tensor ids, positions, slots, picks, starts, lengths, table;
};

Decoder::Decoder(const Checkpoint& checkpoint, const DecoderSettings& settings,
                 const Device& device, const ModelOptions& options)
    : device_(device),
      settings_(settings),
      table_pages_(ceil_div(options.context, kPageTokens)),
      capacity_(capacity_for(options, settings.vocabulary)),
      weights_(load_decoder_weights(checkpoint, settings, device)),
      pool_(std::make_shared<PagePool>(
          device, PoolShape{settings.layers, settings.kv_heads, settings.head_size,
                            table_pages_ * options.sequences})),
      host_indices_(Indices::size(capacity_, table_pages_)),
      programs_(device) {
  const auto floats = [&](int64_t rows, int64_t cols) {
    return device.allocate(DType::F32, rows, cols);
  };
  const auto [tokens, sequences, predictions] = capacity_;
  indices_ = device.allocate(DType::I32, 1, std::ssize(host_indices_));
  device.upload(indices_, std::as_bytes(std::span(host_indices_)));
  residual_ = floats(tokens, settings.width);
  qkv_ = floats(tokens, settings.q_width() + 2 * settings.kv_width());
  attended_ = floats(tokens, settings.q_width());
  const auto fused = [](const DecoderLayer& layer) { return layer.gate_up.weights.uniform(); };
  if (!std::ranges::all_of(weights_.layers, fused)) {
    gate_up_ = floats(tokens, int64_t{2} * settings.ffn_width);
  }
  hidden_ = floats(tokens, settings.ffn_width);
  picked_residual_ = floats(predictions, settings.width);
  picked_attended_ = floats(predictions, settings.q_width());
  logits_ = floats(predictions, settings.vocabulary);
  choices_ = device.allocate(DType::I32, 1, predictions);
  // The largest prefill and decode passes nearly always settle the workspace's size.
  programs_.reserve(ops_for({.rows = capacity_, .gather = true, .greedy = true}));
  programs_.reserve(ops_for({.rows = {sequences, sequences, sequences}, .greedy = true}));
}

void Decoder::run(std::span<const Piece> pieces, std::vector<float>& out) {
  const int64_t count = launch(pieces, false);
  if (count > 0) check_finite(download_more(device_, view(logits_, count), out));
}

void Decoder::run(std::span<const Piece> pieces, std::vector<Token>& out) {
  const int64_t count = launch(pieces, true);
  if (count == 0) return;
  const auto chosen = download_more(device_, choices_.tensor().slice_cols(0, count), out);
  // A row of NaN chooses token 0, so only then is a logit worth fetching.
  for (int64_t row = 0; row < count; ++row) {
    if (chosen[row] != 0) continue;
    std::vector<float> logit;
    check_finite(
        download_more(device_, logits_.tensor().slice_rows(row, 1).slice_cols(0, 1), logit));
  }
}

int64_t Decoder::launch(std::span<const Piece> pieces, bool greedy) {
  PassSize size = {.sequences = std::ssize(pieces)};
  for (const Piece& piece : pieces) {
    size.tokens += std::ssize(piece.tokens);
    size.predictions += piece.predictions;
  }
  const auto padded = [&](int64_t PassSize::*count) {
    return std::min(device_.batch_bucket(size.*count), capacity_.*count);
  };
  const Plan plan = {.rows = {padded(&PassSize::tokens), padded(&PassSize::sequences),
                              padded(&PassSize::predictions)},
                     .gather = size.predictions != size.tokens,
                     .greedy = greedy && size.predictions > 0};
  const Program& program = programs_.get(plan, [&] { return ops_for(plan); });
  upload_indices(pieces, plan.rows);
  program.run();
  return size.predictions;
}

void Decoder::upload_indices(std::span<const Piece> pieces, const PassSize& rows) {
  const Indices host({host_indices_.data(), DType::I32, 1, std::ssize(host_indices_)}, rows,
                     table_pages_);
  const auto data = [](const Tensor& tensor) { return tensor.row<int32_t>(0); };
  // -1 makes padding rows embed as zeros and stay out of the cache.
  std::fill(data(host.ids), data(host.starts), -1);
  std::fill_n(data(host.positions), rows.tokens, 0);
  std::fill_n(data(host.lengths), rows.sequences, 0);

  int32_t row = 0;
  int32_t* pick = data(host.picks);
  int32_t* end = data(host.table);
  for (int64_t s = 0; s < std::ssize(pieces); ++s) {
    const Piece& piece = pieces[s];
    auto position = static_cast<int32_t>(piece.position);
    data(host.starts)[s] = row;
    for (const Token token : piece.tokens) {
      data(host.ids)[row] = token;
      data(host.positions)[row] = position;
      data(host.slots)[row] =
          piece.pages[position / kPageTokens] * kPageTokens + position % kPageTokens;
      ++row;
      ++position;
    }
    for (auto i = static_cast<int32_t>(piece.predictions); i > 0; --i) *pick++ = row - i;
    data(host.lengths)[s] = position;
    end = std::ranges::copy(piece.pages, host.table.row<int32_t>(s)).out;
  }
  std::fill(data(host.starts) + pieces.size(), data(host.lengths), row);

  // The rest of the table lies beyond every length.
  const std::span<const int32_t> used(host_indices_.data(), end);
  device_.upload(indices_.tensor().slice_cols(0, std::ssize(used)), std::as_bytes(used));
}

Linear Decoder::project(const Projection& projection, const Tensor& x, const Tensor& y) const {
  return {x, projection.weights, y, {projection.norm, settings_.norm_eps}, projection.bias};
}

void Decoder::add_feed_forward(const DecoderLayer& layer, const Tensor& x,
                               std::vector<Op>& ops) const {
  const Tensor hidden = view(hidden_, x.rows, layer.down.weights.preferred_input());
  if (layer.gate_up.weights.uniform()) {
    Linear fused = project(layer.gate_up, x, hidden);
    fused.swiglu = true;
    ops.emplace_back(std::move(fused));
  } else {
    const Tensor gate_up = view(gate_up_, x.rows);
    ops.emplace_back(project(layer.gate_up, x, gate_up));
    ops.emplace_back(SwiGlu{gate_up, hidden});
  }
  ops.emplace_back(added(project(layer.down, hidden, x)));
}

std::vector<Op> Decoder::ops_for(const Plan& plan) const {
  const DecoderSettings& s = settings_;
  const int64_t tokens = plan.rows.tokens;
  const int64_t predictions = plan.rows.predictions;
  const Indices indices(indices_, plan.rows, table_pages_);
  const Tensor qkv = view(qkv_, tokens);
  const Tensor q = qkv.slice_cols(0, s.q_width());
  const Tensor k = qkv.slice_cols(s.q_width(), s.kv_width());
  const Tensor v = qkv.slice_cols(s.q_width() + s.kv_width(), s.kv_width());
  Tensor x = view(residual_, tokens);

  std::vector<Op> ops = {Embed{weights_.embedding, indices.ids, x}};
  for (int i = 0; i < s.layers; ++i) {
    const DecoderLayer& layer = weights_.layers[i];
    const KvPages cache = pool_->layer(i);
    const bool last = i + 1 == s.layers;
    ops.emplace_back(project(layer.qkv, x, qkv));
    ops.emplace_back(QkNormRope{.q = q,
                                .k = k,
                                .positions = indices.positions,
                                .frequencies = weights_.rope_frequencies,
                                .magnitude = weights_.rope_magnitude,
                                .pairing = s.pairing,
                                .q_norm = {layer.q_norm, s.norm_eps},
                                .k_norm = {layer.k_norm, s.norm_eps}});
    ops.emplace_back(KvAppend{k, v, indices.slots, cache});
    // From here on, the last layer matters only to the rows that are predicted.
    if (last && predictions == 0) return ops;
    Tensor attended = view(attended_, tokens, layer.output.weights.preferred_input());
    ops.emplace_back(Attention{q, cache, indices.table, indices.starts, indices.lengths, attended});
    if (last && plan.gather) {
      const auto pick = [&](const Tensor& from, const Tensor& buffer) {
        const Tensor picked = view(buffer, predictions, from.type);
        ops.emplace_back(GatherRows{from, indices.picks, picked});
        return picked;
      };
      x = pick(x, picked_residual_);
      attended = pick(attended, picked_attended_);
    }
    ops.emplace_back(added(project(layer.output, attended, x)));
    add_feed_forward(layer, x, ops);
  }

  const Tensor logits = view(logits_, predictions);
  ops.emplace_back(project(weights_.head, x.slice_rows(0, predictions), logits));
  if (plan.greedy) ops.emplace_back(Argmax{logits, choices_.tensor().slice_cols(0, predictions)});
  return ops;
}

}  // namespace packdot
