#include "models/decoder.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "core/check.h"
#include "core/math.h"

namespace packdot {
namespace {

/// A pass that predicts every token is cut short rather than have more logits than this.
constexpr int64_t kMostLogits = int64_t{32} << 20;

constexpr int64_t kMostCandidates = 1024;
/// Beyond the top-k, to take the places of the tokens that penalties push out of it.
constexpr int64_t kSpareCandidates = 96;

constexpr const char* kNotFinite =
    "the logits are not finite: a key or a value is beyond the 65504 that the f16 KV cache holds, "
    "or the model's weights are corrupt";

PassSize capacity_for(const ModelOptions& options, int vocabulary) {
  const int64_t tokens =
      std::min<int64_t>(options.batch_tokens, int64_t{options.context} * options.sequences);
  const int64_t sequences = std::min<int64_t>(options.sequences, tokens);
  const auto affordable = static_cast<int64_t>(std::bit_floor<uint64_t>(kMostLogits / vocabulary));
  return {tokens, sequences, std::clamp(affordable, sequences, tokens)};
}

/// A back end learns lengths only as it runs, and plans for the longest that a page table holds. So
/// a step gets no more of the table than the first of these widths that its sequences fit.
constexpr std::array<int64_t, 2> kStepPages = {64, 256};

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
  check(carries >> 31 == 0, kNotFinite);
}

}  // namespace

/// The index operands of a pass.
struct Decoder::Indices {
  static constexpr int kStateIndices = 4;

  /// With no memory, it only finds the size.
  Indices(const Decoder& decoder, const PassSize& rows, void* memory = nullptr)
      : arena(memory), ids(arena.take(rows.tokens)), picks(arena.take(rows.predictions)) {
    if (decoder.cache_.states()) states = arena.take(rows.sequences, kStateIndices);
    for (const CacheGroups::Group& group : decoder.cache_.groups()) {
      tables.emplace_back(*group.pool, rows.tokens, rows.sequences, arena);
    }
  }

  IndexArena arena;
  Tensor ids;
  Tensor picks;
  Tensor states;                   ///< a row for each field of StateList::Slots
  std::vector<PageTables> tables;  ///< of each group
};

class Decoder::CachedPass final : public ForwardPass {
 public:
  CachedPass(const Decoder& decoder, const Plan& plan)
      : cache_(decoder.cache_),
        plan_(plan),
        indices_(decoder, plan.rows, decoder.indices_.tensor().memory) {
    ids = indices_.ids;
    wants_results = plan.rows.predictions > 0;
    if (plan.gather && wants_results) picks = indices_.picks;
    for (PageTables& tables : indices_.tables) {
      for (Tensor* table : {&tables.table, &tables.packed_table}) {
        if (*table && plan.pages > 0) *table = table->slice_cols(0, plan.pages);
      }
    }
  }

  void attend(ProgramBuilder& builder, AttentionCall call) override {
    const auto [group, layer] = cache_.place_of(call.layer);
    const auto& [pool, paged] = cache_.groups()[group];
    const PageTables& tables = indices_.tables[group];
    call.rope.positions = tables.positions;
    const DecodeStep step = {call.rope, {call.rope.k, call.v, tables.slots, pool->exact(layer)}};
    if (!plan_.step) {
      builder.add(step.rope);
      builder.add(step.append);
    }
    paged.add_upkeep(tables, layer, call.rope.k, plan_.fills && pool->compresses(), builder.ops());
    if (!call.y) return;
    Attention& attention = paged.add_attention(tables, layer, call.rope.q, call.y, builder.ops());
    attention.scale = call.spec.scale;
    if (plan_.step) attention.step = step;
  }

  void recur(ProgramBuilder& builder, int layer, DeltaNet op) override {
    op.query_starts = indices_.tables.front().starts;
    op.states = cache_.states()->states(cache_.place_of(layer).layer);
    int64_t row = 0;
    for (Tensor* slots : {&op.sources, &op.targets, &op.snapshots, &op.snapshot_tokens})
      *slots = indices_.states.slice_rows(row++, 1);
    builder.add(op);
  }

 private:
  const CacheGroups& cache_;
  const Plan& plan_;
  Indices indices_;
};

Decoder::Decoder(const Checkpoint& checkpoint, ModelSpec spec, const Device& device,
                 const ModelOptions& options, const CachePlan& plan)
    : device_(device),
      spec_(std::move(spec)),
      capacity_(capacity_for(options, spec_.vocabulary)),
      network_(Network::load(checkpoint, spec_, device, capacity_.tokens)),
      cache_(device, plan, capacity_.tokens),
      builder_(device, capacity_.tokens),
      host_indices_(Indices(*this, capacity_).arena.size()),
      programs_(device) {
  const auto floats = [&](int64_t rows, int64_t cols) {
    return device.allocate(DType::F32, rows, cols);
  };
  const auto [tokens, sequences, predictions] = capacity_;
  indices_ = device.allocate(DType::I32, 1, std::ssize(host_indices_));
  device.upload(indices_, std::as_bytes(std::span(host_indices_)));
  logits_ = floats(predictions, spec_.vocabulary);
  choices_ = device.allocate(DType::I32, 1, predictions);
  candidates_ = floats(1, 2 * kMostCandidates);
  // The largest prefill and decode passes nearly always settle the workspace's size.
  programs_.reserve(ops_for({.rows = capacity_, .gather = true, .greedy = true, .fills = true}));
  const PassSize decode = {sequences, sequences, sequences};
  programs_.reserve(ops_for({.rows = decode, .greedy = true, .step = is_step(decode)}));
}

void Decoder::run(std::span<const Piece> pieces, std::vector<float>& out) {
  const int64_t count = launch(pieces, false);
  if (count > 0) check_finite(download_more(device_, logits_.tensor().slice_rows(0, count), out));
}

void Decoder::run(std::span<const Piece> pieces, std::vector<Token>& out) {
  download_likeliest(launch(pieces, true), out);
}

void Decoder::run(std::span<const Piece> pieces, std::vector<Token>& out, Sampler& sampler) {
  const int64_t count = launch(pieces, true);
  int64_t row = 0;
  for (const Piece& piece : pieces) {
    for (int64_t later = piece.predictions - 1; later >= 0; --later) {
      const std::span<const Token> before = piece.history.tokens;
      out.push_back(sample(logits_.tensor().slice_rows(row++, 1), sampler,
                           {before.first(before.size() - later), piece.history.prompt_tokens}));
    }
  }
  // Only to check the logits that stayed on the device.
  std::vector<Token> likeliest;
  download_likeliest(count, likeliest);
}

void Decoder::download_likeliest(int64_t count, std::vector<Token>& out) const {
  if (count == 0) return;
  check(std::ranges::min(download_more(device_, choices_.tensor().slice_cols(0, count), out)) >= 0,
        kNotFinite);
}

Token Decoder::sample(const Tensor& logits, Sampler& sampler, const History& history) const {
  if (const std::optional<Token> token = sample_from_top(logits, sampler, history)) return *token;
  std::vector<float> host;
  check_finite(download_more(device_, logits, host));
  return sampler.sample(host, history);
}

std::optional<Token> Decoder::sample_from_top(const Tensor& logits, Sampler& sampler,
                                              const History& history) const {
  const SamplingOptions& options = sampler.options();
  const int64_t wanted = sampler.is_greedy() ? 1 : options.top_k;
  const int64_t k = wanted + (sampler.penalizes() ? kSpareCandidates : 0);
  const bool raises = options.repetition_penalty < 1 || options.presence_penalty < 0 ||
                      options.frequency_penalty < 0;
  if (wanted == 0 || k > std::min(kMostCandidates, logits.cols) || raises) return std::nullopt;

  // The candidates stay in the order of their tokens, so ties fall as they would among all.
  const auto column = [](const Tensor& row) {
    return Tensor{row.memory, row.type, row.cols, 1, 1, row.offset};
  };
  const Tensor both = candidates_.tensor().slice_cols(0, 2 * k);
  Tensor ids = both.slice_cols(k, k);
  ids.type = DType::I32;
  device_.run(TopBlocks{.scores = column(logits), .y = ids});
  device_.run(GatherRows{column(logits), ids, column(both.slice_cols(0, k))});
  std::vector<float> host;
  const std::span<float> top = download_more(device_, both, host).first(k);
  check_finite(top);
  std::vector<Token> tokens(k);
  std::memcpy(tokens.data(), &host[k], k * sizeof(Token));
  if (sampler.penalizes()) {
    // No other token can be above the least of these, before its own penalty or after.
    const float least = std::ranges::min(top);
    sampler.penalize(top, history, tokens);
    if (std::ranges::count_if(top, [&](float logit) { return logit > least; }) < wanted)
      return std::nullopt;
  }
  return tokens[sampler.pick(top)];
}

std::vector<std::string> Decoder::attention_kernels() {
  std::vector<std::string> kernels;
  const PassSize one = {1, 1, 1};
  for (Op& op : ops_for({.rows = one, .step = is_step(one)})) {
    auto* attention = std::get_if<Attention>(&op);
    if (attention == nullptr) continue;
    const std::string with_step = device_.describe(op);
    attention->step.reset();
    std::string kernel = device_.describe(op);
    if (!with_step.ends_with(kernel)) kernel = with_step;  // the step has a kernel of its own
    if (std::ranges::count(kernels, kernel) == 0) kernels.push_back(std::move(kernel));
  }
  return kernels;
}

bool Decoder::is_step(const PassSize& size, bool fills) const {
  // Compressing and choosing pages come between the append and the attention.
  if (fills || cache_.selects()) return false;
  return size.tokens == size.sequences && size.predictions > 0;
}

int64_t Decoder::step_pages(int64_t longest) const {
  const auto fit = std::ranges::lower_bound(kStepPages, ceil_div(longest, kPageTokens));
  const int64_t all = cache_.groups().front().pool->shape().pages;
  return fit == kStepPages.end() ? all : std::min(*fit, all);
}

int64_t Decoder::launch(std::span<const Piece> pieces, bool greedy) {
  PassSize size = {.sequences = std::ssize(pieces)};
  bool fills = false;
  int64_t longest = 0;
  for (const Piece& piece : pieces) {
    fills |= cache_.fills(piece.pages->tokens(), std::ssize(piece.tokens));
    longest = std::max(longest, piece.pages->tokens());
    size.tokens += std::ssize(piece.tokens);
    size.predictions += piece.predictions;
  }
  const auto padded = [&](int64_t PassSize::*count) {
    return std::min(device_.batch_bucket(size.*count), capacity_.*count);
  };
  const int64_t sequences = padded(&PassSize::sequences);
  const bool step = is_step(size, fills);
  const int64_t tokens = step ? sequences : padded(&PassSize::tokens);
  const Plan plan = {.rows = {tokens, sequences, std::min(padded(&PassSize::predictions), tokens)},
                     .gather = size.predictions != size.tokens,
                     .greedy = greedy && size.predictions > 0,
                     .step = step,
                     .fills = fills,
                     .pages = step ? step_pages(longest) : 0};
  const Program& program = programs_.get(plan, [&] { return ops_for(plan); });
  upload_indices(pieces, plan.rows);
  program.run();
  latest_ = size;
  return size.predictions;
}

void Decoder::upload_indices(std::span<const Piece> pieces, const PassSize& rows) {
  const Indices host(*this, rows, host_indices_.data());
  int32_t* const ids = host.ids.row<int32_t>(0);
  int32_t* pick = host.picks.row<int32_t>(0);
  // -1 makes padding rows embed as zeros.
  std::fill(ids, pick + rows.predictions, -1);
  int32_t row = 0;
  for (const Piece& piece : pieces) {
    for (const Token token : piece.tokens) ids[row++] = token;
    for (auto i = static_cast<int32_t>(piece.predictions); i > 0; --i) *pick++ = row - i;
  }
  for (int64_t s = 0; s < host.states.cols; ++s) {
    const auto [source, target, snapshot, tokens] =
        s < std::ssize(pieces) ? pieces[s].pages->state_slots() : StateList::Slots();
    int64_t field = 0;
    for (const int32_t value : {source, target, snapshot, tokens})
      host.states.row<int32_t>(field++)[s] = value;
  }
  const int32_t* end = nullptr;
  for (size_t group = 0; group < host.tables.size(); ++group) {
    growths_.clear();
    for (const Piece& piece : pieces)
      growths_.push_back({&piece.pages->pages(group), std::ssize(piece.tokens)});
    end = host.tables[group].fill(*cache_.groups()[group].pool, growths_);
  }
  const std::span<const int32_t> used(ids, end);
  device_.upload(indices_.tensor().slice_cols(0, std::ssize(used)), std::as_bytes(used));
}

std::vector<Op> Decoder::ops_for(const Plan& plan) {
  return builder_.build([&] {
    CachedPass pass(*this, plan);
    const Tensor x = network_.add_layers(builder_, pass);
    const int64_t predictions = plan.rows.predictions;
    if (predictions == 0) return;
    const Tensor logits = logits_.tensor().slice_rows(0, predictions);
    network_.add_head(builder_, x.slice_rows(0, predictions), logits);
    if (plan.greedy)
      builder_.add(Argmax{logits, choices_.tensor().slice_cols(0, predictions), true});
  });
}

}  // namespace packdot
