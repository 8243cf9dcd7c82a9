#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "packdot/grammar.h"

namespace packdot {

/// Follows one answer through a grammar.
class Matcher {
 public:
  virtual ~Matcher() = default;

  /// Writes which tokens may come next, as Sample::masks.
  virtual void fill(std::span<uint32_t> mask) = 0;
  /// Takes one of those.
  virtual void accept(Token token) = 0;
  /// Undoes the latest calls of `accept`.
  virtual void take_back(int tokens) = 0;
  /// Whether nothing may follow. With end tokens in the vocabulary, that is after one of them.
  virtual bool has_ended() const = 0;
};

class Constraint {
 public:
  virtual ~Constraint() = default;

  virtual int vocabulary() const = 0;
  virtual std::unique_ptr<Matcher> start() const = 0;
};

}  // namespace packdot
