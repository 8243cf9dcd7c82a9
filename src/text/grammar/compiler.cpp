#include <xgrammar/xgrammar.h>

#include <ctime>
#include <mutex>
#include <optional>

#include "core/check.h"
#include "text/grammar/constraint.h"
#include "text/grammar/structure.h"

namespace {

/// xgrammar warns where it leaves a part of a schema or a pattern out.
thread_local std::string first_warning;

}  // namespace

// scripts/install-xgrammar leaves these two for its user to define.
namespace xgrammar {

// NOLINTNEXTLINE(readability-identifier-naming, misc-use-internal-linkage)
[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/,
                               const std::string& message) {
  throw std::runtime_error(message);
}

// NOLINTNEXTLINE(readability-identifier-naming, misc-use-internal-linkage)
void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& message) {
  if (first_warning.empty()) first_warning = message;
}

}  // namespace xgrammar

namespace packdot {
namespace {

constexpr int64_t kCacheBytes = 256 << 20;

/// An ambiguous grammar can take exponential time, for which a whole batch would wait.
constexpr double kSpareSeconds = 1;
constexpr double kSecondsForAToken = 0.025;

/// Of this thread's own work, which a busy machine does not lengthen.
double thread_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

class XgrammarMatcher final : public Matcher {
 public:
  explicit XgrammarMatcher(const xgrammar::CompiledGrammar& grammar)
      : matcher_(grammar, std::nullopt, grammar.GetTokenizerInfo().GetStopTokenIds().empty()) {}

  void fill(std::span<uint32_t> mask) override {
    int64_t words = std::ssize(mask);
    DLTensor tensor = {mask.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words};
    within_budget([&] { matcher_.FillNextTokenBitmask(&tensor); });
  }
  void accept(Token token) override {
    spare_seconds_ += kSecondsForAToken;
    within_budget(
        [&] { check(matcher_.AcceptToken(token), "the grammar does not allow token {}", token); });
  }
  void take_back(int tokens) override { matcher_.Rollback(tokens); }
  bool has_ended() const override { return matcher_.IsTerminated(); }

 private:
  void within_budget(const auto& step) {
    const double start = thread_seconds();
    step();
    spare_seconds_ -= thread_seconds() - start;
    check(spare_seconds_ > 0, "the grammar is too ambiguous: following it takes over {} ms a token",
          1000 * kSecondsForAToken);
  }

  xgrammar::GrammarMatcher matcher_;
  double spare_seconds_ = kSpareSeconds;
};

class XgrammarConstraint final : public Constraint {
 public:
  explicit XgrammarConstraint(xgrammar::CompiledGrammar grammar) : grammar_(std::move(grammar)) {}

  int vocabulary() const override { return grammar_.GetTokenizerInfo().GetVocabSize(); }
  std::unique_ptr<Matcher> start() const override {
    return std::make_unique<XgrammarMatcher>(grammar_);
  }

 private:
  xgrammar::CompiledGrammar grammar_;
};

xgrammar::TokenizerInfo vocabulary_of(const Tokenizer& tokenizer) {
  std::vector<std::string> spellings(tokenizer.size());
  for (Token token = 0; token < tokenizer.size(); ++token) {
    // It never allows a token without bytes.
    if (!tokenizer.is_hidden(token)) spellings[token] = tokenizer.bytes(token);
  }
  const std::span<const Token> ends = tokenizer.end_tokens();
  return {spellings, xgrammar::VocabType::RAW, tokenizer.size(),
          std::vector(ends.begin(), ends.end())};
}

std::string tag_of(std::string_view structure) {
  return fmt::format(R"({{"type": "structural_tag", "format": {}}})", structure);
}

/// Turns xgrammar's exceptions into refusals.
auto refusing(const auto& step) {
  try {
    return step();
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    const std::string_view message = error.what();
    fail("the grammar cannot be enforced: {:.500}", message.substr(0, message.find('\n')));
  }
}

}  // namespace

void structure::check_enforceable(std::string_view structure) {
  refusing([&] {
    first_warning.clear();
    const auto parsed = xgrammar::Grammar::FromStructuralTag(tag_of(structure));
    if (const auto* error = std::get_if<xgrammar::StructuralTagError>(&parsed))
      throw std::runtime_error(std::visit([](const auto& each) { return each.what(); }, *error));
    if (!first_warning.empty()) throw std::runtime_error(first_warning);
  });
}

struct GrammarCompiler::State {
  Tokenizer tokenizer;
  std::once_flag once;  ///< sorting a vocabulary takes a while, and few callers need it
  std::optional<xgrammar::GrammarCompiler> compiler;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer) : state_(new State{tokenizer}) {}

std::shared_ptr<const Constraint> GrammarCompiler::compile(const Grammar& grammar) const {
  if (!grammar) return nullptr;
  const std::string format = structure::of(grammar);
  // Apart from the compiler's cache, which would swallow the warnings of a second call.
  structure::check_enforceable(format);
  std::call_once(state_->once, [&] {
    state_->compiler.emplace(vocabulary_of(state_->tokenizer), 1, true, kCacheBytes);
  });
  return refusing([&] {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
    return std::make_shared<XgrammarConstraint>(
        state_->compiler->CompileStructuralTag(tag_of(format)));
  });
}

}  // namespace packdot
