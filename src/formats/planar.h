// The formats with neither blocks nor groups. A row may have any length.
#pragma once

#include "formats/codec.h"

namespace packdot {

extern const Storage kDenseF32, kDenseF16, kDenseBf16;
extern const Storage kFp8, kFp8A8;
extern const Storage kInt8Rows;

}  // namespace packdot
