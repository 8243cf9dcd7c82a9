// One pass of a decoder over its cache: what it is made of, its index operands, and its ops.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "models/adapter_set.h"
#include "models/cache_groups.h"
#include "models/forward_pass.h"

namespace packdot {

/// Consecutive tokens of one sequence.
struct Piece {
  std::span<const Token> tokens;
  SequenceCache* pages = nullptr;  ///< grown to end with the tokens; null for padding
  int64_t predictions = 0;         ///< how many of the last tokens need one
  /// The column of Decoder::launch's `drawn` that holds the piece's one token, if the host does not
  /// know it yet.
  int32_t carried = -1;
  /// How many of the last tokens came by SequenceCache::add_draft. In a pass with any, each piece
  /// has just one token before them, and predicts from all.
  int64_t drafts = 0;
};

/// The sizes of one pass through a decoder.
struct PassSize {
  int64_t tokens = 0;
  int64_t sequences = 0;
  int64_t predictions = 0;

  bool operator==(const PassSize&) const = default;
};

/// What a pass makes of its predictions.
struct PassOutputs {
  bool logits = false;
  bool likeliest = false;  ///< needs the logits
  bool hidden = false;
  bool of_mtp = false;  ///< only the MTP head runs, on pieces of one token

  bool operator==(const PassOutputs&) const = default;
};

/// What tells one program from another.
struct PassPlan {
  PassSize rows;        ///< padded to the device's buckets
  bool gather = false;  ///< the predicted rows are not simply the first ones
  PassOutputs outputs;
  /// In a pass that mixes answers and prompts: the first rows, which are sequences of one token
  /// or padding, and have an attention of their own.
  int64_t singles = 0;
  bool step = false;     ///< the attention of single tokens takes a DecodeStep
  bool fills = false;    ///< a page fills, and is compressed
  int64_t pages = 0;     ///< the width of the page tables, or 0 for all of it
  int64_t drafts = 0;    ///< no sequence has more
  bool adapted = false;  ///< some sequence has an adapter

  bool operator==(const PassPlan&) const = default;
};

struct PassIndices {
  /// With no memory, it only finds the size.
  PassIndices(const CacheGroups& cache, const PassPlan& plan, void* memory = nullptr);

  /// Fills them in, where they lie in host memory. Returns the part that has to be uploaded.
  std::span<const int32_t> fill(const CacheGroups& cache, std::span<const Piece> pieces) const;
  /// For a plan that is `adapted`.
  void fill_adapters(const AdapterChoices& choices, std::span<const Piece> pieces) const;

  IndexArena arena;
  Tensor ids;
  Tensor picks;
  Tensor pick_positions, pick_starts;
  Tensor adapters, pick_adapters;
  Tensor states;         ///< a row for each field of StateList::Slots
  Tensor intermediates;  ///< as in DeltaNet
  /// With which a CausalConvolution takes each of those as a snapshot.
  Tensor intermediate_tokens, no_slots;
  Tensor last_hidden, hidden_before;  ///< MtpHead::fill gives these
  Tensor single_starts, prompt_starts;
  std::vector<PageTables> tables;  ///< of each group

 private:
  void fill_states(std::span<const Piece> pieces) const;
};

class CachedPass final : public ForwardPass {
 public:
  /// `indices` has the memory for them on each of Device::members.
  CachedPass(const CacheGroups& cache, const PassPlan& plan, std::span<const Buffer> indices);

  const PassIndices& indices() const { return indices_; }

  void attend(ProgramBuilder& builder, AttentionCall call) override;
  void recur(ProgramBuilder& builder, int layer, DeltaNet op) override;
  void convolve(ProgramBuilder& builder, CausalConvolution op) override;
  bool needs_index(int layer) const override;
  void move_to(size_t member) override;

 private:
  void take_indices();
  /// `call` has only the heads of the place.
  void attend_at(ProgramBuilder& builder, AttentionCall call, CachePlan::Place place) const;
  void add_attention(ProgramBuilder& builder, const AttentionCall& call, CachePlan::Place place,
                     const PageTables& tables, int64_t first, int64_t count,
                     const std::optional<DecodeStep>& step = {}) const;
  void set_slots(auto& op, const Tensor& states) const;

  const CacheGroups& cache_;
  const PassPlan& plan_;
  std::span<const Buffer> memory_;
  size_t member_ = 0;
  PassIndices indices_;
};

}  // namespace packdot
