#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "models/cache_groups.h"
#include "models/network.h"
#include "packdot/sampler.h"
#include "runtime/program_cache.h"

namespace packdot {

/// Consecutive tokens of one sequence.
struct Piece {
  std::span<const Token> tokens;
  SequenceCache* pages = nullptr;  ///< grown to end with the tokens
  int64_t predictions = 0;         ///< how many of the last tokens need one
  History history;                 ///< ends with the tokens
};

/// The sizes of one pass through a decoder.
struct PassSize {
  int64_t tokens = 0;
  int64_t sequences = 0;
  int64_t predictions = 0;

  bool operator==(const PassSize&) const = default;
};

/// Runs a Network on its cache. It pads passes to the device's buckets, and replays a program for
/// each.
class Decoder {
 public:
  /// Takes options whose defaults are filled in.
  Decoder(const Checkpoint& checkpoint, ModelSpec spec, const Device& device,
          const ModelOptions& options, const CachePlan& plan);

  const ModelSpec& spec() const { return spec_; }
  size_t weight_bytes() const { return network_.nbytes(); }
  const CacheGroups& cache() const { return cache_; }
  /// What the pieces of one pass may add up to.
  const PassSize& capacity() const { return capacity_; }

  std::vector<std::string> attention_kernels();
  double mean_chosen_experts() const {
    return network_.mean_chosen_experts(device_, latest_.tokens, latest_.predictions);
  }

  /// All cache the pieces' tokens and append the predictions to `out`.
  void run(std::span<const Piece> pieces, std::vector<float>& out);
  void run(std::span<const Piece> pieces, std::vector<Token>& out);
  void run(std::span<const Piece> pieces, std::vector<Token>& out, Sampler& sampler);

 private:
  /// What tells one program from another.
  struct Plan {
    PassSize rows;        ///< padded to the device's buckets
    bool gather = false;  ///< the predicted rows are not simply the first ones
    bool greedy = false;
    bool step = false;   ///< the attention takes a DecodeStep
    bool fills = false;  ///< a page fills, and is compressed
    int64_t pages = 0;   ///< the width of the page tables, or 0 for all of it

    bool operator==(const Plan&) const = default;
  };
  struct Indices;
  class CachedPass;

  /// Refuses logits that are not finite.
  void download_likeliest(int64_t count, std::vector<Token>& out) const;
  Token sample(const Tensor& logits, Sampler& sampler, const History& history) const;
  /// Fetches only the largest logits. Gives nothing where those do not settle it.
  std::optional<Token> sample_from_top(const Tensor& logits, Sampler& sampler,
                                       const History& history) const;
  bool is_step(const PassSize& size, bool fills = false) const;
  int64_t step_pages(int64_t longest) const;
  /// Returns the number of predictions.
  int64_t launch(std::span<const Piece> pieces, bool greedy);
  void upload_indices(std::span<const Piece> pieces, const PassSize& rows);
  std::vector<Op> ops_for(const Plan& plan);

  Device device_;
  ModelSpec spec_;
  PassSize capacity_;
  Network network_;
  CacheGroups cache_;
  ProgramBuilder builder_;

  PassSize latest_;
  std::vector<Growth> growths_;  ///< kept between passes for its memory
  std::vector<int32_t> host_indices_;
  Buffer indices_;
  Buffer logits_;
  Buffer choices_;
  Buffer candidates_;  ///< for a sampler: the likeliest logits, then their tokens
  ProgramCache<Plan> programs_;
};

}  // namespace packdot
