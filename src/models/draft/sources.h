// What DraftOptions ask of the models, before any weights are loaded.
#pragma once

#include <memory>

#include "models/decoder.h"

namespace packdot {

/// Adds the layer of the checkpoint's MTP head to its model_spec. Refuses a model that has none,
/// and a head whose tensors are not right.
ModelSpec with_mtp(ModelSpec spec, const Checkpoint& checkpoint);

/// The checkpoint's model_spec, with its MTP head if the options use that. Refuses bad options, and
/// a draft model of another vocabulary.
ModelSpec spec_for_drafts(const Checkpoint& checkpoint, const DraftOptions& options);

/// The draft model that goes with a model of these completed options.
class DraftModelPlan {
 public:
  DraftModelPlan(const ModelOptions& target, const Device& device);

  CachePlan& cache() { return cache_; }
  const CachePlan& cache() const { return cache_; }
  /// Its weights and a pass.
  uint64_t bytes_besides_cache() const;
  std::unique_ptr<Decoder> load() const;

 private:
  std::shared_ptr<const Checkpoint> checkpoint_;
  Device device_;
  ModelSpec spec_;
  ModelOptions options_;
  CachePlan cache_;
};

}  // namespace packdot
