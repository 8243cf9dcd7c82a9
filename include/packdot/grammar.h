// Answers that keep to a JSON schema, a regular expression or a grammar.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "packdot/export.h"
#include "packdot/tokenizer.h"

namespace packdot {

struct Grammar {
  enum class Kind : uint8_t {
    None,
    JsonObject,  ///< any; it needs no text
    JsonSchema,
    Regex,
    Ebnf,       ///< as llama.cpp writes it (GBNF), from the rule `root`
    Structure,  ///< a format of xgrammar's structural tags, as ChatTemplate::prepare gives
  };

  Kind kind = Kind::None;
  std::string text;

  explicit operator bool() const { return kind != Kind::None; }
};

/// A grammar that is compiled for one vocabulary. Any number of answers and threads may share it.
class Constraint;

/// Keeps what it has compiled lately. Copies share it, and any thread may use it.
class PACKDOT_API GrammarCompiler {
 public:
  explicit GrammarCompiler(const Tokenizer& tokenizer);

  /// Null for no grammar. Refuses one that it could not enforce in full.
  std::shared_ptr<const Constraint> compile(const Grammar& grammar) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace packdot
