#pragma once

#include "arrays.h"
#include "packdot/picture.h"

namespace packdot::python {

/// From uint8 [height, width, 3], or 4 with opacity, whose shape Python has checked.
Picture picture_of(nb::handle array);
nb::object to_numpy(Picture picture);

}  // namespace packdot::python
