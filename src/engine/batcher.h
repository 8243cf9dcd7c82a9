#pragma once

#include <memory>
#include <vector>

#include "engine/scheduler.h"
#include "engine/sizing.h"

namespace packdot {

/// The engine without its thread: it takes jobs through the model, a pass at a time.
///
/// Where downloads are queued it runs ahead, so that the device never waits for the host:
///
///     device   | forward n | sample n | forward n+1                      | sample n+1 |
///     host       plan and launch n+1    deliver n, then ask for sample n+1
///
/// The tokens of pass n reach pass n+1 on the device. Penalties and masks still see them, since
/// they are needed only by the sample. A job that ends in pass n wastes one row of the next.
///
/// Drafts follow from the latest token, so the passes that verify them do not run ahead. It waits
/// for that token only if those before it promise drafts that pay.
class Batcher {
 public:
  Batcher(const Checkpoint& checkpoint, const Device& device, const EngineOptions& options,
          bool runs_ahead);

  const AdapterChoices& adapters() const { return decoder_.adapters(); }
  const ModelSpec& spec() const { return decoder_.spec(); }
  /// With the defaults filled in.
  const EngineOptions& options() const { return options_; }
  EngineStatus status() const;

  void add(std::shared_ptr<Job> job);
  /// Never throws: a failure goes to the jobs that it touches. Returns whether any are left.
  bool step();
  void cancel_all();

 private:
  struct Pass {
    std::vector<Work> work;
    Draws draws;
    QueuedDownload hidden;
    QueuedDownload fence;  ///< if it has neither
  };

  void run(Pass& pass);
  /// Plans drafts for a pass that only continues answers. Empty if none are likely to pay.
  std::vector<Speculation> plan_drafts(std::span<const Work> pass) const;
  void run_with_drafts(Pass& pass, std::span<Speculation> answers);
  void launch(const Pass& pass);
  void ask_for_results(Pass& pass);
  void deliver(Pass& pass);
  /// Runs `act`, whose failure is the job's alone, and releases the job if it has ended.
  void on_behalf_of(Job& job, const auto& act);
  void abandon(const Pass& pass, const std::exception_ptr& error);

  EngineOptions options_;
  Decoders decoders_;
  Decoder& decoder_ = decoders_.model;
  Speculator speculator_;
  BatchSampler sampler_;
  Scheduler scheduler_;
  bool runs_ahead_;
  Pass in_flight_;
  std::vector<Piece> pieces_;  ///< kept between passes for its memory
  int64_t output_tokens_ = 0;
  int64_t drafted_tokens_ = 0;
  int64_t accepted_tokens_ = 0;
  std::exception_ptr broken_;  ///< the device's failure
};

}  // namespace packdot
