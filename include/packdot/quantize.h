#pragma once

#include <cstdint>
#include <string_view>

#include "packdot/checkpoint.h"
#include "packdot/export.h"
#include "packdot/format.h"

namespace packdot {

/// A view of `source` whose matrices are converted as they are read, and whose vectors and routers
/// are F32.
///
/// `type` is the name of a format or of one of llama.cpp's mixes, such as "q4_k_m", in any letter
/// case. A matrix whose rows are not whole blocks of its format gets a similar one with smaller
/// blocks, with a warning. The 1-bit and ternary types, NVFP4 and FP8 keep the embedding and the
/// head wider.
///
/// Unless `options.force` is set, it refuses an architecture that it does not know, and a 1-bit or
/// ternary type for weights that were not trained for it.
PACKDOT_API Checkpoint quantize(const Checkpoint& source, std::string_view type,
                                const QuantizeOptions& options = {});

/// The same, but any adapters stay apart and unrounded, where `quantize` merges them first.
PACKDOT_API Checkpoint quantize_base(Checkpoint source, std::string_view type,
                                     const QuantizeOptions& options = {});

/// The format that `type` gives most matrices. Refuses a name that is no type.
PACKDOT_API Format main_format(std::string_view type);

/// The next three apply the rules above to a single matrix. This gives `format`, or a similar one
/// if rows of `cols` are not whole blocks of it.
PACKDOT_API Format fitted_format(Format format, int64_t cols);
/// Whether it has 1-bit or ternary weights, which only a model that was trained for them survives.
PACKDOT_API bool is_low_bit(Format format);
/// Refuses weights that such a format would ruin. A few rows tell.
PACKDOT_API void check_trained_for(const PackedMatrix& weights, Format format);

}  // namespace packdot
