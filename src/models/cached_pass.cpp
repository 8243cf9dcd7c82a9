#include "models/cached_pass.h"

#include "ops/op.h"

#include <algorithm>

namespace packdot {

PassIndices::PassIndices(const CacheGroups& cache, const PassPlan& plan, void* memory)
    : arena(memory), ids(arena.take(plan.rows.tokens)), picks(arena.take(plan.rows.predictions)) {
  constexpr int kStateIndices = 4;
  const PassSize& rows = plan.rows;
  pick_positions = arena.take(rows.predictions);
  pick_starts = arena.take(rows.sequences + 1);
  if (plan.adapted) {
    adapters = arena.take(rows.tokens);
    pick_adapters = arena.take(rows.predictions);
  }
  if (cache.states()) states = arena.take(rows.sequences, kStateIndices);
  if (cache.states() && plan.drafts > 0) {
    intermediates = arena.take(rows.sequences, plan.drafts);
    intermediate_tokens = arena.take(rows.sequences, plan.drafts);
    no_slots = arena.take(rows.sequences);
  }
  if (cache.has_mtp()) {
    last_hidden = arena.take(rows.sequences);
    hidden_before = arena.take(rows.tokens);
  }
  if (plan.singles > 0) {
    single_starts = arena.take(plan.singles + 1);
    prompt_starts = arena.take(rows.sequences - plan.singles + 1);
  }
  for (const CacheGroups::Group& group : cache.groups())
    tables.emplace_back(*group.pool, rows.tokens, rows.sequences, arena, plan.pages);
}

std::span<const int32_t> PassIndices::fill(const CacheGroups& cache,
                                           std::span<const Piece> pieces) const {
  int32_t* const first = ids.row<int32_t>(0);
  // -1 makes padding rows embed as zeros.
  std::fill(first, pick_starts.row<int32_t>(0), -1);
  int32_t* pick_start = pick_starts.row<int32_t>(0);
  int32_t row = 0, picked = 0;
  for (const Piece& piece : pieces) {
    for (const Token token : piece.tokens) first[row++] = token;
    *pick_start++ = picked;
    for (auto i = static_cast<int32_t>(piece.predictions); i > 0; --i, ++picked) {
      picks.row<int32_t>(0)[picked] = row - i;
      pick_positions.row<int32_t>(0)[picked] = static_cast<int32_t>(piece.pages->tokens()) - i;
    }
  }
  std::fill(pick_start, pick_starts.row<int32_t>(0) + pick_starts.cols, picked);
  fill_states(pieces);
  std::vector<Growth> growths;
  const int32_t* end = nullptr;
  for (size_t group = 0; group < tables.size(); ++group) {
    growths.clear();
    for (const Piece& piece : pieces)
      growths.push_back({piece.pages != nullptr ? &piece.pages->pages(group) : nullptr,
                         std::ssize(piece.tokens)});
    end = tables[group].fill(*cache.groups()[group].pool, growths);
  }
  const int64_t singles = single_starts.cols - 1;
  const int64_t padding = std::ranges::count(pieces, nullptr, &Piece::pages);
  for (int64_t s = 0; s < single_starts.cols; ++s)
    single_starts.row<int32_t>(0)[s] = static_cast<int32_t>(std::min(s, singles - padding));
  for (int64_t s = 0; s < prompt_starts.cols; ++s) {
    prompt_starts.row<int32_t>(0)[s] =
        tables.front().starts.row<int32_t>(0)[singles + s] - static_cast<int32_t>(singles);
  }
  return {first, end};
}

void PassIndices::fill_adapters(const AdapterChoices& choices,
                                std::span<const Piece> pieces) const {
  int32_t *row = adapters.row<int32_t>(0), *picked = pick_adapters.row<int32_t>(0);
  std::fill(row, picked + pick_adapters.cols, -1);
  for (const Piece& piece : pieces) {
    const int32_t index = piece.pages != nullptr ? choices.index_of(piece.pages->adapter()) : -1;
    row = std::fill_n(row, piece.tokens.size(), index);
    picked = std::fill_n(picked, piece.predictions, index);
  }
}

void PassIndices::fill_states(std::span<const Piece> pieces) const {
  for (int64_t s = 0; s < states.cols; ++s) {
    const SequenceCache* const own = s < std::ssize(pieces) ? pieces[s].pages : nullptr;
    const auto [source, target, snapshot, tokens] =
        own != nullptr ? own->state_slots() : StateList::Slots();
    int64_t field = 0;
    for (const int32_t value : {source, target, snapshot, tokens})
      states.row<int32_t>(field++)[s] = value;
    for (int32_t t = 0; t < intermediates.rows; ++t) {
      const bool drafted = own != nullptr && t < pieces[s].drafts;
      intermediates.row<int32_t>(t)[s] = drafted ? own->intermediate_slots()[t] : -1;
      intermediate_tokens.row<int32_t>(t)[s] = t + 1;
      no_slots.row<int32_t>(0)[s] = -1;
    }
  }
}

CachedPass::CachedPass(const CacheGroups& cache, const PassPlan& plan,
                       std::span<const Buffer> indices)
    : cache_(cache),
      plan_(plan),
      memory_(indices),
      indices_(cache, plan, indices.front().tensor().memory) {
  take_indices();
  wants_results = plan.rows.predictions > 0;
  if (plan.gather && wants_results) picks = indices_.picks;
  attends_to_picks = !cache.selects();
}

void CachedPass::move_to(size_t member) {
  if (std::exchange(member_, member) == member) return;
  indices_ = PassIndices(cache_, plan_, memory_[member].tensor().memory);
  take_indices();
  if (picks) picks = indices_.picks;
}

void CachedPass::take_indices() {
  ids = indices_.ids;
  adapters = indices_.adapters;
  result_adapters = indices_.pick_adapters;
}

bool CachedPass::needs_index(int layer) const {
  return cache_.groups()[cache_.places_of(layer).front().group].pool->shape().own_index.heads > 0;
}

void CachedPass::add_attention(ProgramBuilder& builder, const AttentionCall& call,
                               CachePlan::Place place, const PageTables& tables, int64_t first,
                               int64_t count, const std::optional<DecodeStep>& step) const {
  Attention& attention = cache_.groups()[place.group].attention.add_attention(
      tables, place.layer, call.rope.q.slice_rows(first, count), call.y.slice_rows(first, count),
      builder.ops(), call.index.q);
  attention.scale = call.spec.scale;
  attention.sinks = call.sinks;
  attention.step = step;
}

void CachedPass::attend(ProgramBuilder& builder, AttentionCall call) {
  for (const CachePlan::Place& place : cache_.places_of(call.layer)) {
    const int heads = cache_.groups()[place.group].pool->shape().kv_heads;
    AttentionCall own = call;
    for (Tensor* each : {&own.rope.q, &own.rope.k, &own.v, &own.y, &own.sinks}) {
      const int64_t step = each->cols / call.spec.kv_heads;
      if (*each) *each = each->slice_cols(place.first_head * step, heads * step);
    }
    attend_at(builder, own, place);
  }
}

void CachedPass::attend_at(ProgramBuilder& builder, AttentionCall call,
                           CachePlan::Place place) const {
  const int layer = place.layer;
  const auto& [pool, paged] = cache_.groups()[place.group];
  const PageTables& tables = indices_.tables[place.group];
  const auto step_of = [&, own = pool->exact(layer)](int64_t first, int64_t count) {
    QkNormRope rope = call.rope;
    rope.q = rope.q.slice_rows(first, count);
    rope.k = rope.k.slice_rows(first, count);
    rope.positions = tables.positions.slice_cols(first, count);
    return DecodeStep{
        rope,
        {rope.k, call.v.slice_rows(first, count), tables.slots.slice_cols(first, count), own},
        call.value_norm,
        static_cast<int>(1 + plan_.drafts)};
  };
  const int64_t rows = call.rope.q.rows;
  const int64_t first_rows = plan_.singles > 0 ? plan_.singles : rows;
  std::optional<DecodeStep> step;
  const auto attend_first_rows = [&] {
    add_attention(builder, call, place,
                  plan_.singles > 0 ? tables.section(0, indices_.single_starts) : tables, 0,
                  first_rows, step);
  };
  if (call.rope.k) {
    if (plan_.step && call.y) step = step_of(0, first_rows);
    if (const int64_t fused = step ? first_rows : 0; fused < rows)
      std::ranges::copy(ops_of(step_of(fused, rows - fused)), std::back_inserter(builder.ops()));
    // A token reads its own page from the exact pool, so a step may run before that is compressed.
    if (step) attend_first_rows();
    paged.add_upkeep(tables, layer, call.rope.k, plan_.fills && pool->compresses(), builder.ops());
    if (call.index.q) paged.own_index().add_heads(tables, layer, call.index, builder.ops());
    if (!call.y) return;
  } else {
    const bool picked = picks && attends_to_picks;
    call.rope.positions = picked ? indices_.pick_positions : tables.positions;
    builder.add(call.rope);
    if (picked)
      return add_attention(builder, call, place, tables.section(0, indices_.pick_starts), 0, rows);
  }

  if (plan_.singles > 0) {
    add_attention(builder, call, place, tables.section(first_rows, indices_.prompt_starts),
                  first_rows, rows - first_rows);
  }
  if (!step) attend_first_rows();
}

void CachedPass::set_slots(auto& op, const Tensor& states) const {
  op.query_starts = indices_.tables.front().starts;
  op.states = states;
  int64_t row = 0;
  for (Tensor* slots : {&op.sources, &op.targets, &op.snapshots, &op.snapshot_tokens})
    *slots = indices_.states.slice_rows(row++, 1);
}

void CachedPass::recur(ProgramBuilder& builder, int layer, DeltaNet op) {
  set_slots(op, cache_.states()->states(cache_.places_of(layer).front().layer));
  op.intermediates = indices_.intermediates;
  builder.add(op);
}

void CachedPass::convolve(ProgramBuilder& builder, CausalConvolution op) {
  set_slots(op, cache_.states()->convolution_states());
  // A model has one of these, so it can run again for each intermediate state.
  for (int64_t t = 0; t < indices_.intermediates.rows; ++t) {
    const ProgramBuilder::Scope scope(builder);
    CausalConvolution again = op;
    again.y = builder.temporary(op.y.rows, op.y.cols);
    again.targets = indices_.no_slots;
    again.snapshots = indices_.intermediates.slice_rows(t, 1);
    again.snapshot_tokens = indices_.intermediate_tokens.slice_rows(t, 1);
    builder.add(again);
  }
  builder.add(op);
}

}  // namespace packdot
