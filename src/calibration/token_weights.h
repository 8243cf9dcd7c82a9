// How much each token of a text counts, and how far all of them can be trusted.
#pragma once

#include "calibration/products.h"

namespace packdot::calibration {

/// A factor for each token's row of a mixer's input. The few streams that are many times the usual
/// size are attention sinks: the norm hides them, but every later token takes in their values.
Eigen::VectorXf sink_weights(const Floats& stream);

/// The same for what is added to the stream, which the next norm divides by its size.
Eigen::VectorXf stream_weights(const Floats& stream);

/// For ErrorFeedback. Some correlations of the inputs belong to the text's subject, and the fewer
/// tokens there are for each input, the more are chance.
float damping_for(const Floats& x);

}  // namespace packdot::calibration
