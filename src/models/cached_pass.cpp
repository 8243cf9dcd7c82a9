#include "models/cached_pass.h"

#include <algorithm>

namespace packdot {

PassIndices::PassIndices(const CacheGroups& cache, const PassPlan& plan, void* memory)
    : arena(memory), ids(arena.take(plan.rows.tokens)), picks(arena.take(plan.rows.predictions)) {
  constexpr int kStateIndices = 4;
  const PassSize& rows = plan.rows;
  if (cache.states()) states = arena.take(rows.sequences, kStateIndices);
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
  int32_t* pick = picks.row<int32_t>(0);
  // -1 makes padding rows embed as zeros.
  std::fill(first, pick + picks.cols, -1);
  int32_t row = 0;
  for (const Piece& piece : pieces) {
    for (const Token token : piece.tokens) first[row++] = token;
    for (auto i = static_cast<int32_t>(piece.predictions); i > 0; --i) *pick++ = row - i;
  }
  for (int64_t s = 0; s < states.cols; ++s) {
    const SequenceCache* const own = s < std::ssize(pieces) ? pieces[s].pages : nullptr;
    const auto [source, target, snapshot, tokens] =
        own != nullptr ? own->state_slots() : StateList::Slots();
    int64_t field = 0;
    for (const int32_t value : {source, target, snapshot, tokens})
      states.row<int32_t>(field++)[s] = value;
  }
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

CachedPass::CachedPass(const CacheGroups& cache, const PassPlan& plan, void* indices)
    : cache_(cache), plan_(plan), indices_(cache, plan, indices) {
  ids = indices_.ids;
  wants_results = plan.rows.predictions > 0;
  if (plan.gather && wants_results) picks = indices_.picks;
}

void CachedPass::attend(ProgramBuilder& builder, AttentionCall call) {
  const CachePlan::Place place = cache_.place_of(call.layer);
  const int layer = place.layer;
  const PagePool* const pool = cache_.groups()[place.group].pool.get();
  const PagedAttention& paged = cache_.groups()[place.group].attention;
  const PageTables& tables = indices_.tables[place.group];
  const auto step_of = [&](int64_t first, int64_t count) {
    QkNormRope rope = call.rope;
    rope.q = rope.q.slice_rows(first, count);
    rope.k = rope.k.slice_rows(first, count);
    rope.positions = tables.positions.slice_cols(first, count);
    return DecodeStep{rope,
                      {rope.k, call.v.slice_rows(first, count),
                       tables.slots.slice_cols(first, count), pool->exact(layer)}};
  };
  const int64_t rows = plan_.rows.tokens;
  const int64_t first_rows = plan_.singles > 0 ? plan_.singles : rows;
  if (const int64_t fused = plan_.step ? first_rows : 0; fused < rows) {
    const DecodeStep apart = step_of(fused, rows - fused);
    builder.add(apart.rope);
    builder.add(apart.append);
  }
  paged.add_upkeep(tables, layer, call.rope.k, plan_.fills && pool->compresses(), builder.ops());
  if (!call.y) return;
  const auto add_attention = [&](const PageTables& own, int64_t first, int64_t count) {
    Attention& attention = paged.add_attention(own, layer, call.rope.q.slice_rows(first, count),
                                               call.y.slice_rows(first, count), builder.ops());
    attention.scale = call.spec.scale;
    if (plan_.step && first == 0) attention.step = step_of(0, count);
  };
  if (plan_.singles == 0) return add_attention(tables, 0, rows);
  add_attention(tables.section(first_rows, indices_.prompt_starts), first_rows, rows - first_rows);
  add_attention(tables.section(0, indices_.single_starts), 0, first_rows);
}

void CachedPass::recur(ProgramBuilder& builder, int layer, DeltaNet op) {
  op.query_starts = indices_.tables.front().starts;
  op.states = cache_.states()->states(cache_.place_of(layer).layer);
  int64_t row = 0;
  for (Tensor* slots : {&op.sources, &op.targets, &op.snapshots, &op.snapshot_tokens})
    *slots = indices_.states.slice_rows(row++, 1);
  builder.add(op);
}

}  // namespace packdot
