// The paged, compressed KV cache of LanguageModel, for a model of your own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "packdot/device.h"
#include "packdot/export.h"
#include "packdot/kv_options.h"

namespace packdot {

struct KvCacheShape {
  int layers = 1;
  int heads = 0;  ///< of the queries
  int kv_heads = 0;
  int head_size = 0;
  int context = 8192;      ///< most tokens in a sequence
  int sequences = 1;       ///< they are numbered from 0, and start empty
  int batch_tokens = 512;  ///< most tokens in one pass
};

/// One layer's share of a pass. The rows are the new tokens of sequence 0, then those of 1, and so
/// on. Positions are already applied to q and k.
struct KvLayerPass {
  int layer = 0;
  Tensor q;            ///< [M, heads · head_size]
  Tensor k;            ///< [M, kv_heads · head_size]
  Tensor v;            ///< shaped like k
  Tensor y;            ///< shaped like q
  float scale = 0.0F;  ///< multiplies q · k; 0 stands for 1/√head_size
  Tensor sinks;        ///< optional, as in Attention
  Tensor mask;         ///< likewise, for as many keys as the context has
};

/// A pass is one `advance`, and then one `attend` for each layer, all on one stream. Memory grows
/// with use. Use it from one thread at a time, as its device.
class PACKDOT_API KvCache {
 public:
  KvCache(const Device& device, const KvCacheShape& shape, const KvOptions& options = {});
  KvCache(KvCache&&) noexcept;
  KvCache& operator=(KvCache&&) noexcept;
  ~KvCache();

  const KvCacheShape& shape() const;
  int64_t length(int sequence) const;
  /// What all sequences hold now. A shared page counts once.
  size_t bytes_in_use() const;
  /// In a sequence that fills the context, with its exact pages.
  size_t bytes_per_token() const;

  /// Begins a pass that adds counts[s] tokens to sequence s. A refusal leaves the lengths as they
  /// were. `stream` is as in Launch.
  void advance(std::span<const int32_t> counts, void* stream = nullptr);
  size_t workspace_bytes(const KvLayerPass& pass) const;
  /// Stores k and v, compresses the pages that they fill, and writes causal attention to y. A CUDA
  /// graph that captures it serves every later pass with as many tokens and as many busy sequences.
  void attend(const KvLayerPass& pass, const Launch& launch = {});
  /// The ops that `attend` runs, to record or describe them. The Attention is the last, so the
  /// others alone fill a cache without reading it.
  std::vector<Op> ops(const KvLayerPass& pass) const;

  /// Forgets every token from `length` on. Refuses a cut inside a page that is shared, or that has
  /// only its compressed copy left, which is never so for a page of the latest pass.
  void truncate(int sequence, int64_t length);
  /// Makes sequence s what sources[s] was, as beam search needs. Copies share their full pages,
  /// and are left empty if there is no memory for the rest.
  void reorder(std::span<const int32_t> sources, void* stream = nullptr);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace packdot
