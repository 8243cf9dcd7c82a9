// Choosing the largest values. A long list is cut into chunks, one for a block, whose winners are
// the list of the next round.
#pragma once

#include "backends/cuda/kernels/kernel.h"

namespace packdot::cuda {

struct Contender {
  uint32_t rank;  ///< ordered as the values are; 0 stands for no contender
  int32_t index;
};

struct SelectRound {
  static constexpr int kRun = 8;  ///< neighbouring entries that a thread takes
  static constexpr int kMostThreads = 1024;
  static constexpr int kChunk = kRun * kMostThreads;

  int count;  ///< entries in each list
  int chunks;
  const Contender* from;  ///< null in the first round, which reads the op's values
  Contender* to;          ///< null in the last, which has one chunk and writes the op's result
};

struct ArgmaxArgs {
  SelectRound round;
  Rows x;
  int32_t* indices;
  bool finite;
};

/// List l is head l / tokens of token l % tokens.
struct TopArgs {
  SelectRound round;
  Rows scores;
  int tokens;
  int blocks;
  const int32_t* valid;
  int force_begin;
  int force_end;
  int k;
  Rows y;
};

/// A faster first round for a small k. A block takes a chunk of the lists of a few neighbouring
/// tokens, whose scores lie side by side, and a warp then takes each list.
struct FewRound {
  static constexpr int kMostWinners = 32;
  static constexpr int kTokens = 8;
  static constexpr int kChunk = 1024;
};

Kernel<ArgmaxArgs> argmax_kernel();
Kernel<TopArgs> top_few_kernel();
Kernel<TopArgs> top_kernel();

}  // namespace packdot::cuda
