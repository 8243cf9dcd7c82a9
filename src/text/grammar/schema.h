#pragma once

#include <string>

#include "packdot/json.h"

namespace packdot {

/// A JSON schema for which xgrammar allows only what `schema` does. Refuses the keywords that it
/// would pass over. Properties keep their order, unless they are `sorted` as by Jinja's dictsort.
std::string enforceable_schema(const Json& schema, bool sorted = false);

}  // namespace packdot
