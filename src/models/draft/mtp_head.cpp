#include "models/draft/mtp_head.h"

#include <algorithm>
#include <numeric>

namespace packdot {

MtpHead::MtpHead(WeightLoader& loader, Projection embedding, Projection head, const PassSize& most)
    : embedding_(std::move(embedding)),
      embedding_norm_(loader.upload_norm(TensorRole::MtpEmbeddingNorm, loader.spec().layers)),
      hidden_norm_(loader.upload_norm(TensorRole::MtpHiddenNorm, loader.spec().layers)),
      projection_(loader.upload(loader.read(loader.spec().layers, {TensorRole::MtpProjection}))),
      mixer_(loader, loader.spec().layers),
      feed_forward_(loader, loader.spec().layers, most.tokens),
      head_(std::move(head)),
      hidden_(loader.device().allocate(DType::F32, most.tokens + 2 * most.sequences,
                                       loader.spec().width)),
      first_of_pass_(most.sequences),
      first_of_step_(most.sequences + most.tokens) {
  head_.norm = loader.upload_norm(TensorRole::MtpOutputNorm, loader.spec().layers);
  head_.eps = loader.spec().norm_eps;
}

int32_t MtpHead::row_before(const Piece& piece, bool of_mtp) const {
  if (of_mtp && piece.carried >= 0) return static_cast<int32_t>(first_of_step_ + piece.carried);
  const auto [pass, first_position, first_row] = piece.pages->hidden_rows;
  const int64_t position = piece.pages->tokens() - std::ssize(piece.tokens) - 1;
  if (pass != passes_ || position < first_position) return -1;
  return static_cast<int32_t>(first_of_pass_ + first_row + position - first_position);
}

void MtpHead::fill(const PassIndices& indices, std::span<const Piece> pieces, bool of_mtp) {
  int32_t* const last = indices.last_hidden.row<int32_t>(0);
  int32_t* const before = indices.hidden_before.row<int32_t>(0);
  std::fill_n(last, indices.last_hidden.cols, -1);
  std::fill_n(before, indices.hidden_before.cols, -1);
  int64_t row = 0;
  for (int32_t s = 0; s < std::ssize(pieces); row += std::ssize(pieces[s++].tokens)) {
    const Piece& piece = pieces[s];
    if (piece.pages == nullptr) continue;
    if (of_mtp) {
      before[row] = row_before(piece, true);
      continue;
    }
    // The pass overwrites the rows of the one before, so it first sets this one aside.
    last[s] = static_cast<int32_t>(row_before(piece, false) - first_of_pass_);
    before[row] = s;
    const int64_t count = std::ssize(piece.tokens);
    std::iota(before + row + 1, before + row + count, static_cast<int32_t>(first_of_pass_ + row));
    piece.pages->hidden_rows = {passes_ + 1, piece.pages->tokens() - count, row};
  }
  if (!of_mtp) ++passes_;
}

Tensor MtpHead::add_input(ProgramBuilder& builder, const CachedPass& pass) const {
  const int64_t rows = pass.ids.cols, width = hidden_.tensor().cols;
  const Tensor x = builder.temporary(rows, width);
  const ProgramBuilder::Scope scope(builder);
  const Tensor both = builder.temporary(rows, 2 * width);
  builder.add(Embed{embedding_.weights, pass.ids, x, embedding_.rotation, embedding_.signs});
  builder.add(RmsNorm{x, both.slice_cols(0, width), {embedding_norm_, head_.eps}});
  builder.add(GatherRows{hidden_, pass.indices().hidden_before, x});
  builder.add(RmsNorm{x, both.slice_cols(width, width), {hidden_norm_, head_.eps}});
  projection_.add(builder, both, x);
  return x;
}

void MtpHead::follow(ProgramBuilder& builder, CachedPass& pass,
                     const std::function<void(const Tensor&)>& add_final_norm) const {
  const ProgramBuilder::Scope scope(builder);
  const Tensor& last = pass.indices().last_hidden;
  const Tensor of_pass =
      hidden_.tensor().slice_rows(first_of_pass_, first_of_step_ - first_of_pass_);
  builder.add(GatherRows{of_pass, last, hidden_.tensor().slice_rows(0, last.cols)});
  add_final_norm(of_pass.slice_rows(0, pass.ids.cols));
  mixer_.mix(builder, pass, add_input(builder, pass), false);
}

void MtpHead::add_step(ProgramBuilder& builder, CachedPass& pass, const Tensor& logits) const {
  const Tensor x = add_input(builder, pass);
  mixer_.add_output(builder, mixer_.mix(builder, pass, x, true), x);
  feed_forward_.add(builder, x, {});
  const Tensor last = x.slice_rows(0, logits.rows);
  builder.add(RmsNorm{
      last, hidden_.tensor().slice_rows(first_of_step_, last.rows), {head_.norm, head_.eps}});
  head_.add(builder, last, logits);
}

}  // namespace packdot
