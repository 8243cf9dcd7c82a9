// Measures what a model's predictions lose when one of its matrices gets a format.
#pragma once

#include <set>

#include "calibration/subject.h"
#include "io/importance.h"

namespace packdot::calibration {

/// Matrices that share a format: one, or a gate and its up, which run faster so.
struct Unit {
  std::vector<std::string> names;
  std::vector<Format> formats;
  std::vector<double> losses;  ///< the KL divergence to expect of each
};

/// Those that a matrix with rows of this length may have, from the narrowest.
std::vector<Format> formats_for(int64_t cols);

/// Rounds each unit coarsely in a stream of its own, which then goes through the rest of the model.
/// Other formats lose in proportion to their squared errors.
///
/// Errors are weighed by `importance`, or with `learn` by the inputs that the tokens give. The
/// `kept` matrices of the layers get no units.
std::vector<Unit> measure_units(const Subject& subject, const std::set<std::string>& kept,
                                Importance importance, bool learn, const Progress& progress);

}  // namespace packdot::calibration
