// What the units of one target offer each other. Every thread of the team calls `run`.
#pragma once

#include <algorithm>
#include <string>

#include "backends/cpu/simd.h"
#include "backends/cpu/team.h"
#include "packdot/ops.h"

PACKDOT_SIMD_BEGIN

void run(const RmsNorm& op, Worker& worker);
void run(const SwiGlu& op, Worker& worker);
void run(const SigmoidGate& op, Worker& worker);
void run(const GatherRows& op, Worker& worker);
void run(const GatherCols& op, Worker& worker);
void run(const Argmax& op, Worker& worker);
void run(const QkNormRope& op, Worker& worker);
void run(const KvAppend& op, Worker& worker);
void run(const PageRelevance& op, Worker& worker);
void run(const IndexQuantize& op, Worker& worker);
void run(const IndexAppend& op, Worker& worker);
void run(const ReorderScales& op, Worker& worker);
void run(const WeightedSum& op, Worker& worker);
void run(const SoftCap& op, Worker& worker);
void run(const IndexScores& op, Worker& worker);
void run(const BlockMask& op, Worker& worker);
void run(const MixStreams& op, Worker& worker);
void run(const AddToStreams& op, Worker& worker);
void run(const MatchStreams& op, Worker& worker);
void run(const CausalConvolution& op, Worker& worker);

void run(const Linear& op, Worker& worker, Workspace& workspace);
void run(const TransposedLinear& op, Worker& worker, Workspace& workspace);
void run(const AddLora& op, Worker& worker, Workspace& workspace);
void run(const Embed& op, Worker& worker, Workspace& workspace);
void run(const Attention& op, Worker& worker, Workspace& workspace);
void run(const KvCompress& op, Worker& worker, Workspace& workspace);
void run(const TopBlocks& op, Worker& worker, Workspace& workspace);
void run(const ScorePages& op, Worker& worker, Workspace& workspace);
void run(const MixPages& op, Worker& worker, Workspace& workspace);
void run(const BlockScores& op, Worker& worker, Workspace& workspace);
void run(const GroupNormFactors& op, Worker& worker, Workspace& workspace);
void run(const Convolution& op, Worker& worker, Workspace& workspace);
void run(const WideAttention& op, Worker& worker, Workspace& workspace);
void run(const Route& op, Worker& worker, Workspace& workspace);
void run(const Experts& op, Worker& worker, Workspace& workspace);
void run(const DeltaNet& op, Worker& worker, Workspace& workspace);
void run(const Sample& op, Worker& worker, Workspace& workspace);
void run(const HeadLinear& op, Worker& worker, Workspace& workspace);
void run(const NormAdd& op, Worker& worker, Workspace& workspace);

void reserve(const Linear& op, Workspace& workspace);
void reserve(const TransposedLinear& op, Workspace& workspace);
void reserve(const AddLora& op, Workspace& workspace);
void reserve(const Embed& op, Workspace& workspace);
void reserve(const Attention& op, Workspace& workspace);
void reserve(const KvCompress& op, Workspace& workspace);
void reserve(const TopBlocks& op, Workspace& workspace);
void reserve(const ScorePages& op, Workspace& workspace);
void reserve(const MixPages& op, Workspace& workspace);
void reserve(const BlockScores& op, Workspace& workspace);
void reserve(const GroupNormFactors& op, Workspace& workspace);
void reserve(const Convolution& op, Workspace& workspace);
void reserve(const WideAttention& op, Workspace& workspace);
void reserve(const Route& op, Workspace& workspace);
void reserve(const Experts& op, Workspace& workspace);
void reserve(const DeltaNet& op, Workspace& workspace);
void reserve(const Sample& op, Workspace& workspace);
void reserve(const HeadLinear& op, Workspace& workspace);
void reserve(const NormAdd& op, Workspace& workspace);

std::string details(const Linear& op);
std::string details(const Experts& op);
std::string details(const Attention& op);
std::string details(const ScorePages& op);
std::string details(const MixPages& op);
std::string details(const BlockScores& op);

void copy(Row from, Row to);
void clear(Row row);
/// Only copies if the norm is absent. `to` may be `from`.
void normalize(Row from, const Norm& norm, Row to);
void modulate(Row row, const Modulation& modulation);
/// Does nothing if they are absent.
void apply_signs(Row row, const Tensor& signs);

/// The sequence of a ragged batch that owns a row, or -1.
inline int64_t sequence_at(const Tensor& query_starts, int64_t row) {
  const int32_t* starts = query_starts.row<int32_t>(0);
  const int64_t after = std::upper_bound(starts, starts + query_starts.cols, row) - starts;
  return after == query_starts.cols ? -1 : after - 1;
}

PACKDOT_SIMD_END
