#include "models/decoder.h"

#include <algorithm>
#include <bit>

#include "core/check.h"
#include "families/family.h"
#include "runtime/transfer.h"

namespace packdot {
namespace {

/// A pass that predicts every token is cut short rather than have more logits than this.
constexpr int64_t kMostLogits = int64_t{32} << 20;

/// Batches of prompts and answers come in many sizes.
constexpr size_t kMostPrograms = 256;

/// An expert gets only its share of a pass's tokens, and needs about as many as a dense matrix does
/// to be worth reading. A browser has too little memory for that.
int default_batch_tokens(const ModelConfig& config, const Device& device) {
  constexpr int kDense = 512;
  if (config.experts == 0 || device.uses_handles()) return kDense;
  return kDense * std::clamp(config.experts / config.chosen_experts / 2, 1, 8);
}

PassSize capacity_for(const ModelOptions& options, int vocabulary) {
  const int64_t tokens =
      std::min<int64_t>(options.batch_tokens, int64_t{options.context} * options.sequences);
  const int64_t sequences = std::min<int64_t>(options.sequences, tokens);
  const auto affordable = static_cast<int64_t>(std::bit_floor<uint64_t>(kMostLogits / vocabulary));
  return {tokens, sequences, std::clamp(affordable, sequences, tokens)};
}

/// Single tokens before prompts are padded with sequences of their own.
PassSize with_padding(const PassSize& capacity) {
  return {capacity.tokens, 2 * capacity.sequences, capacity.predictions};
}

std::vector<Placement> placements_for(const Checkpoint& checkpoint, const ModelSpec& spec,
                                      const Device& device, const LayerSplit& split,
                                      uint64_t cache_bytes, uint64_t pass_bytes) {
  std::vector<Placement> placements;
  for (size_t member = 0; member < device.members().size(); ++member) {
    const auto own =
        static_cast<uint64_t>(split.cache_share(member) * static_cast<double>(cache_bytes));
    placements.emplace_back(checkpoint, spec, device, split, member, own + pass_bytes);
  }
  return placements;
}

/// Those at the start.
int64_t count_singles(std::span<const Piece> pieces) {
  return std::ranges::find_if(pieces, [](const Piece& piece) { return piece.tokens.size() > 1; }) -
         pieces.begin();
}

template <class T>
std::span<T> download_more(const Device& device, const Tensor& from, std::vector<T>& out) {
  const size_t count = from.rows * from.cols;
  out.resize(out.size() + count);
  const std::span<T> added = std::span(out).last(count);
  device.download(from, std::as_writable_bytes(added));
  return added;
}

std::string kernel_of(const Device& device, Attention op) {
  const std::string with_step = device.describe(op);
  op.step.reset();
  const std::string alone = device.describe(op);
  return with_step.ends_with(alone) ? alone : with_step;  // the step may have a kernel of its own
}

void check_finite(std::span<const float> logits) {
  // Only an exponent of all ones carries into the top bit. Unlike isfinite, this vectorises.
  uint32_t carries = 0;
  for (const float logit : logits) {
    carries |= (std::bit_cast<uint32_t>(logit) & 0x7F800000U) + 0x00800000U;
  }
  if (carries >> 31 != 0) throw NotFinite();
}

}  // namespace

ModelOptions completed_options(ModelOptions options, const ModelSpec& spec, const Device& device) {
  if (options.context == 0) options.context = std::min(spec.trained_context, kDefaultContext);
  if (options.batch_tokens == 0) options.batch_tokens = default_batch_tokens(spec, device);
  check_capacity(options.context, options.sequences, options.batch_tokens);
  check_context(spec, options.context);
  if (options.context > spec.trained_context) {
    warn("the model was trained for {} tokens, and degrades beyond them", spec.trained_context);
  }
  return options;
}

uint64_t pass_bytes(const ModelSpec& spec, const ModelOptions& options) {
  // Room for what does not shrink with the tokens, such as attention's splits.
  constexpr uint64_t kLeastWorkspace = 32 << 20;
  const PassSize most = capacity_for(options, spec.vocabulary);
  const int64_t each = int64_t{24} * spec.width + int64_t{4} * spec.heads * spec.head_size;
  return kLeastWorkspace +
         sizeof(float) * (most.tokens * each + most.predictions * spec.vocabulary);
}

Decoder::Decoder(const Checkpoint& checkpoint, ModelSpec spec, const Device& device,
                 const ModelOptions& options, uint64_t later_bytes,
                 const std::function<CachePlan(const LayerSplit&)>& plan)
    : Decoder(checkpoint, std::move(spec), device, options, later_bytes, plan,
              AdapterSet(checkpoint, options.adapters)) {}

Decoder::Decoder(const Checkpoint& checkpoint, ModelSpec spec, const Device& device,
                 const ModelOptions& options, uint64_t later_bytes,
                 const std::function<CachePlan(const LayerSplit&)>& plan,
                 const AdapterSet& adapters)
    : device_(device),
      spec_(std::move(spec)),
      adapters_(checkpoint, options.adapters),
      capacity_(capacity_for(options, spec_.vocabulary)),
      split_(checkpoint, spec_, device),
      placements_(placements_for(checkpoint, spec_, device, split_, later_bytes + adapters.nbytes(),
                                 pass_bytes(spec_, options))),
      network_(Network::load(checkpoint, spec_, device, with_padding(capacity_), &split_,
                             placements_, &adapters)),
      cache_(device, plan(split_).divided(spec_, split_), capacity_.tokens),
      builder_(device, capacity_.tokens),
      host_indices_(PassIndices(cache_, {.rows = with_padding(capacity_),
                                         .singles = 1,
                                         .drafts = DraftOptions::kMostTokens,
                                         .adapted = true})
                        .arena.size()),
      programs_(device, kMostPrograms) {
  for (size_t member = 0; member < placements_.size(); ++member) {
    const Placement& own = placements_[member];
    indices_.push_back(to_device(own.device(), host_indices_, 1));
    if (!own.host()) continue;
    emit_warning(own.summary());
    programs_.relay().offload(member, {own.device(), *own.host(), own.streaming_room()});
  }
  const auto floats = [&](int64_t rows, int64_t cols) {
    return device.allocate(DType::F32, rows, cols);
  };
  const auto [tokens, sequences, predictions] = capacity_;
  logits_ = floats(predictions, spec_.vocabulary);
  choices_ = device.allocate(DType::I32, 1, predictions);
  hidden_ = floats(predictions, spec_.width);
  if (spec_.ngrams.layer >= 0) {
    ngram_table_.emplace(checkpoint, spec_.ngrams);
    ngrams_ = floats(tokens, spec_.ngrams.width());
  }
  // The largest prefill and decode passes nearly always settle the workspace's size.
  const PassOutputs greedy = {.logits = true, .likeliest = true};
  const bool adapted = adapters.size() > 0;
  programs_.reserve(legs_for(
      {.rows = capacity_, .gather = true, .outputs = greedy, .fills = true, .adapted = adapted}));
  const PassSize decode = {sequences, sequences, sequences};
  programs_.reserve(
      legs_for({.rows = decode, .outputs = greedy, .step = is_step(decode), .adapted = adapted}));
  // So that an op which the device lacks is refused now.
  programs_.relay().check_ops(legs_for({.rows = {1, 1, 1}, .outputs = greedy, .adapted = adapted}));
  for (const std::string& kernel : attention_kernels()) {
    if (kernel.find("slowly") != std::string::npos) emit_warning(kernel);
  }
}

void Decoder::run(std::span<const Piece> pieces, std::vector<float>& out) {
  launch(pieces, {.logits = true});
  if (latest_.predictions > 0) check_finite(download_more(device_, logits(), out));
}

void Decoder::run(std::span<const Piece> pieces, std::vector<Token>& out) {
  launch(pieces, {.logits = true, .likeliest = true});
  if (latest_.predictions == 0) return;
  if (std::ranges::min(download_more(device_, likeliest(), out)) < 0) throw NotFinite();
}

std::vector<std::string> Decoder::attention_kernels() {
  std::vector<std::string> kernels;
  const PassSize one = {1, 1, 1};
  for (const Leg& leg : legs_for({.rows = one, .step = is_step(one)})) {
    for (const Op& op : leg.ops) {
      const auto* attention = std::get_if<Attention>(&op);
      if (attention == nullptr) continue;
      std::string kernel = kernel_of(placements_[leg.member].device(), *attention);
      if (std::ranges::count(kernels, kernel) == 0) kernels.push_back(std::move(kernel));
    }
  }
  return kernels;
}

bool Decoder::is_step(const PassSize& size) const {
  // Choosing pages comes between the append and the attention.
  if (cache_.selects()) return false;
  return size.tokens == size.sequences && size.predictions > 0;
}

/// A back end learns lengths only as it runs, and plans for the longest that a page table holds. So
/// a table is cut to the first of a few widths that its sequences fit, which also spares the
/// upload.
int64_t Decoder::table_width(int64_t longest) const {
  int64_t width = 64;
  while (width * kPageTokens < longest) width *= 4;
  return std::min(width, cache_.groups().front().pool->shape().pages);
}

int64_t Decoder::rows_of_singles(int64_t count) const { return padded(count, capacity_.sequences); }

PassPlan Decoder::plan_to_verify(const PassSize& size, int64_t drafts, int64_t longest,
                                 bool fills) const {
  const int64_t rows = padded(size.tokens, capacity_.predictions);
  return {.rows = {rows, padded(size.sequences, capacity_.sequences), rows},
          .outputs = {.logits = true},
          .step = !fills && !cache_.selects(),
          .fills = fills,
          .pages = cache_.selects() ? 0 : table_width(longest),
          .drafts = padded(1 + drafts, 1 + DraftOptions::kMostTokens) - 1};
}

void Decoder::prepare_to_verify(int64_t drafts) {
  PassPlan plan = plan_to_verify({1 + drafts, 1, 1 + drafts}, drafts, 1, false);
  plan.adapted = adapters_.index_of(0) >= 0;
  programs_.get(plan, [&] { return legs_for(plan); });
}

PassPlan Decoder::plan_for(std::span<const Piece> pieces, const PassSize& size,
                           PassOutputs outputs) const {
  PassPlan plan = {.gather = size.predictions != size.tokens,
                   .outputs = size.predictions > 0 ? outputs : PassOutputs()};
  int64_t longest = 0, drafts = 0;
  for (const Piece& piece : pieces) {
    plan.fills |= cache_.fills(piece.pages->tokens(), std::ssize(piece.tokens));
    longest = std::max(longest, piece.pages->tokens());
    drafts = std::max(drafts, piece.drafts);
  }
  if (drafts > 0) return plan_to_verify(size, drafts, longest, plan.fills);
  const int64_t singles = count_singles(pieces);
  const int64_t gap = rows_of_singles(singles) - singles;
  if (singles > 0 && singles < size.sequences && size.tokens + gap <= capacity_.tokens &&
      !cache_.selects()) {
    plan.singles = singles + gap;
    plan.step = is_step({singles, singles, size.predictions});
    plan.rows = {padded(size.tokens + gap, capacity_.tokens),
                 plan.singles + padded(size.sequences - singles, capacity_.sequences)};
    plan.gather |= gap > 0;
  } else {
    plan.step = is_step(size);
    plan.rows.sequences = padded(size.sequences, capacity_.sequences);
    plan.rows.tokens = plan.step ? plan.rows.sequences : padded(size.tokens, capacity_.tokens);
  }
  plan.rows.predictions =
      std::min(padded(size.predictions, capacity_.predictions), plan.rows.tokens);
  // A lone prompt has one program however long it grows.
  if ((plan.step || size.sequences > 1) && !cache_.selects()) plan.pages = table_width(longest);
  return plan;
}

void Decoder::launch(std::span<const Piece> pieces, PassOutputs outputs, const Tensor& drawn) {
  PassSize size = {.sequences = std::ssize(pieces)};
  for (const Piece& piece : pieces) {
    size.tokens += std::ssize(piece.tokens);
    size.predictions += piece.predictions;
  }
  PassPlan plan = plan_for(pieces, size, outputs);
  plan.adapted = !outputs.of_mtp && std::ranges::any_of(pieces, [&](const Piece& piece) {
    return adapters_.index_of(piece.pages->adapter()) >= 0;
  });
  const Program& program = programs_.get(plan, [&] { return legs_for(plan); });

  static constexpr Token kPadding = -1;  // which embeds as zeros
  const int64_t singles = plan.singles > 0 ? count_singles(pieces) : 0;
  padded_pieces_.assign(pieces.begin(), pieces.end());
  padded_pieces_.insert(padded_pieces_.begin() + singles, plan.singles - singles, {{&kPadding, 1}});
  const PassIndices indices(cache_, plan, host_indices_.data());
  if (MtpHead* mtp = network_.mtp()) mtp->fill(indices, padded_pieces_, outputs.of_mtp);
  if (plan.adapted) indices.fill_adapters(adapters_, padded_pieces_);
  const auto used = indices.fill(cache_, padded_pieces_);
  for (size_t member = 0; member < indices_.size(); ++member) {
    placements_[member].device().upload(indices_[member].tensor().slice_cols(0, std::ssize(used)),
                                        std::as_bytes(used));
  }
  copy_carried(padded_pieces_, drawn);
  if (ngram_table_) upload_ngrams(padded_pieces_, plan.rows.tokens, drawn);
  program.run();
  latest_ = size;
}

void Decoder::copy_carried(std::span<const Piece> pieces, const Tensor& drawn) const {
  int64_t row = 0;
  for (size_t first = 0, count = 0; first < pieces.size(); first += count) {
    const int32_t source = pieces[first].carried;
    count = 1;
    if (source < 0) {
      row += std::ssize(pieces[first].tokens);
      continue;
    }
    // Sequences keep their order from pass to pass, so one copy usually serves them all.
    int64_t run = 1;
    while (first + run < pieces.size() && pieces[first + run].carried == source + run) ++run;
    device_.copy(indices_.front().tensor().slice_cols(row, run), drawn.slice_cols(source, run));
    row += run;
    count = run;
  }
}

/// The table is on the host, which therefore has to wait for any tokens that are carried.
void Decoder::upload_ngrams(std::span<const Piece> pieces, int64_t rows, const Tensor& drawn) {
  std::vector<Token> carried;
  if (std::ranges::max(pieces, {}, &Piece::carried).carried >= 0)
    download_more(device_, drawn, carried);
  const int64_t width = spec_.ngrams.width();
  std::vector<float> values(rows * width);
  int64_t row = 0;
  for (const Piece& piece : pieces) {
    const auto tokens =
        piece.carried >= 0 ? std::span<const Token>(&carried[piece.carried], 1) : piece.tokens;
    if (piece.pages != nullptr && ngram_table_) {
      ngram_table_->look_up(piece.pages->remember(tokens),
                            std::span(values).subspan(row * width, tokens.size() * width));
    }
    row += std::ssize(tokens);
  }
  device_.upload(ngrams_.tensor().slice_rows(0, rows), std::as_bytes(std::span(values)));
}

std::vector<Leg> Decoder::legs_for(const PassPlan& plan) {
  return builder_.build_legs([&] {
    CachedPass pass(cache_, plan, indices_);
    if (ngram_table_) pass.ngrams = ngrams_.tensor().slice_rows(0, plan.rows.tokens);
    const int64_t predictions = plan.rows.predictions;
    const Tensor logits = logits_.tensor().slice_rows(0, predictions);
    if (plan.outputs.of_mtp) {
      network_.mtp()->add_step(builder_, pass, logits);
    } else {
      const Tensor x = spec_.has_mtp() ? network_.add_layers_and_mtp(builder_, pass)
                                       : network_.add_layers(builder_, pass);
      if (predictions == 0) return;
      const Tensor last = x.slice_rows(0, predictions);
      if (plan.outputs.hidden)
        network_.add_final_norm(builder_, last, hidden_.tensor().slice_rows(0, predictions));
      if (plan.outputs.logits) network_.add_head(builder_, last, logits);
    }
    if (plan.outputs.likeliest)
      builder_.add(Argmax{logits, choices_.tensor().slice_cols(0, predictions), true});
  });
}

}  // namespace packdot
