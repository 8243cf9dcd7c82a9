// The Exchange of exchange.cuh for a cluster, whose blocks divide the queries and send each other
// their states.
#pragma once

#include "backends/cuda/kernels/hopper/ptx.cuh"
#include "backends/cuda/kernels/step.h"

namespace packdot::cuda {

static_assert(StepPlan::kMostSplits <= kMostClusterBlocks);

template <int HeadSize>
class ClusterExchange {
  static constexpr int kPitch = StepPlan{HeadSize}.state_pitch();

 public:
  static constexpr bool kStartsEarly = true;

  struct Shared {
    alignas(16) float inbox[StepPlan::kMostQueries + StepPlan::kMostSplits][kPitch];
    Barrier delivered;
  };

  template <class Args>
  PACKDOT_DEVICE ClusterExchange(const Args& args, Shared& shared, int queries, int query)
      : shared_(shared), rank_(blockIdx.x % args.splits), queries_(queries), query_(query) {
    if (threadIdx.x == 0) shared_.delivered.init(1);
    publish_barriers();
    if (args.splits > 1) meet_cluster();
  }

  PACKDOT_DEVICE void announce() const {}

  PACKDOT_DEVICE void expect(int blocks) const {
    const int own = (queries_ - rank_ + blocks - 1) / blocks;
    if (threadIdx.x == 0) shared_.delivered.arrive_expecting(own * blocks * kPitch * 4);
  }

  PACKDOT_DEVICE void put(int blocks, int col, const float4& quad) const {
    send(query_ % blocks, reinterpret_cast<float4*>(states(blocks) + rank_ * kPitch + col), quad,
         shared_.delivered);
  }

  PACKDOT_DEVICE bool collect(int blocks) const {
    if (query_ % blocks != rank_) return false;
    shared_.delivered.wait(0);
    return true;
  }

  PACKDOT_DEVICE float* states(int blocks) const { return shared_.inbox[query_ - query_ % blocks]; }

 private:
  Shared& shared_;
  int rank_;
  int queries_;
  int query_;
};

}  // namespace packdot::cuda
