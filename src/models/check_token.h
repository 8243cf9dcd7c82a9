#pragma once

#include "core/check.h"
#include "packdot/token.h"

namespace packdot {

inline void check_token(Token token, int vocabulary) {
  check(token >= 0 && token < vocabulary, "token {} is outside the vocabulary of {}", token,
        vocabulary);
}

}  // namespace packdot
