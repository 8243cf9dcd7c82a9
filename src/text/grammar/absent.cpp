// In place of compiler.cpp, in a build without xgrammar.
#include "core/check.h"
#include "packdot/grammar.h"
#include "text/grammar/structure.h"

namespace packdot {

// Compiling refuses them all.
void structure::check_enforceable(std::string_view /*structure*/) {}

GrammarCompiler::GrammarCompiler(const Tokenizer& /*tokenizer*/) {}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static)
std::shared_ptr<const Constraint> GrammarCompiler::compile(const Grammar& grammar) const {
  check(!grammar, "this build of packdot has no grammars: it needs PACKDOT_GRAMMAR");
  return nullptr;
}

}  // namespace packdot
