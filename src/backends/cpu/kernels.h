// What the units of one target offer each other. Every thread of the team calls `run`.
#pragma once

#include <string>

#include "backends/cpu/simd.h"
#include "backends/cpu/team.h"
#include "packdot/ops.h"

PACKDOT_SIMD_BEGIN

void run(const RmsNorm& op, Worker& worker);
void run(const SwiGlu& op, Worker& worker);
void run(const GatherRows& op, Worker& worker);
void run(const Argmax& op, Worker& worker);
void run(const QkNormRope& op, Worker& worker);
void run(const KvAppend& op, Worker& worker);

void run(const Linear& op, Worker& worker, Workspace& workspace);
void run(const Embed& op, Worker& worker, Workspace& workspace);
void run(const Attention& op, Worker& worker, Workspace& workspace);

void reserve(const Linear& op, Workspace& workspace);
void reserve(const Embed& op, Workspace& workspace);
void reserve(const Attention& op, Workspace& workspace);

std::string details(const Linear& op);
std::string details(const Attention& op);

void copy(Row from, Row to);
void clear(Row row);
/// Only copies if the norm is absent. `to` may be `from`.
void normalize(Row from, const Norm& norm, Row to);

PACKDOT_SIMD_END
