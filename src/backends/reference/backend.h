#pragma once

#include "ops/backend.h"

namespace packdot {

/// Plain scalar code that computes in f64: the oracle for the other back ends.
extern const BackendFactory kReferenceBackend;

}  // namespace packdot
