#include <algorithm>
#include <array>
#include <charconv>
#include <initializer_list>
#include <utility>

#include "core/check.h"
#include "text/jinja/budget.h"
#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace packdot::jinja {
namespace {

using Type = Node::Type;
using Words = std::initializer_list<std::string_view>;

/// The arithmetic operators, from the loosest binding to the tightest. All associate to the left.
constexpr std::array<std::array<std::string_view, 4>, 4> kArithmetic = {
    {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}};

class Parser {
 public:
  explicit Parser(std::string_view source) : lexemes_(lex(source)) {}

  Node run() {
    try {
      return block({});
    } catch (const Error& error) {
      fail("line {}: {}", peek().line, error.what());
    }
  }

 private:
  const Lexeme& peek(size_t ahead = 0) const {
    return lexemes_[std::min(next_ + ahead, lexemes_.size() - 1)];
  }
  bool at(Lexeme::Type type) const { return peek().type == type; }
  bool at(std::string_view word, size_t ahead = 0) const {
    const Lexeme& lexeme = peek(ahead);
    return (lexeme.type == Lexeme::Type::Name || lexeme.type == Lexeme::Type::Symbol) &&
           lexeme.text == word;
  }
  template <class Range = Words>
  bool at_any(const Range& words, size_t ahead = 0) const {
    return std::ranges::any_of(words, [&](std::string_view word) { return at(word, ahead); });
  }
  std::string take() { return lexemes_[next_++].text; }
  bool accept(std::string_view word) {
    const bool found = at(word);
    next_ += found;
    return found;
  }

  [[noreturn]] void unexpected(std::string_view wanted) const {
    check(!at(Lexeme::Type::End), "expected {} before the end", wanted);
    fail("expected {}, not '{:.40}'", wanted, peek().text);
  }
  void expect(std::string_view word) {
    if (!accept(word)) {
      unexpected(fmt::format("'{}'", word));
    }
  }
  std::string name() {
    if (!at(Lexeme::Type::Name)) {
      unexpected("a name");
    }
    return take();
  }

  static void adopt(Node& parent, Node child) {
    // A chain such as a + b + c deepens the tree without deepening the parser.
    check(child.height < 2 * kMaxNesting, "an expression is longer than the limit of {} operations",
          2 * kMaxNesting);
    parent.height = std::max(parent.height, child.height + 1);
    parent.children.push_back(std::move(child));
  }
  template <class... Children>
  Node node(Type type, std::string name = {}, Children... children) const {
    Node node{.type = type, .line = peek().line, .name = std::move(name)};
    (adopt(node, std::move(children)), ...);
    return node;
  }
  Node literal(Value value = {}) const { return {.line = peek().line, .value = std::move(value)}; }
  Level deeper() { return {depth_, kMaxNesting, "statements and expressions"}; }

  /// Calls `element` for each of a list separated by commas, and takes the closing bracket.
  template <class Element>
  void separated(std::string_view close, Element element) {
    while (!accept(close)) {
      element();
      if (!at(close)) {
        expect(",");
      }
    }
  }

  /// Statements up to a tag that begins with one of `ends`. The next lexeme is then that word.
  Node block(Words ends) {
    const Level level = deeper();
    Node block = node(Type::Block);
    while (!(at("{%") && at_any(ends, 1))) {
      if (at(Lexeme::Type::End)) {
        if (ends.size() > 0) {
          unexpected(fmt::format("'{}'", *ends.begin()));
        }
        return block;
      }
      if (at(Lexeme::Type::Data)) {
        adopt(block, node(Type::Print, {}, literal(from_utf8(take()))));
      } else if (accept("{{")) {
        adopt(block, node(Type::Print, {}, expressions()));
        expect("}}");
      } else {
        expect("{%");
        adopt(block, statement());
        expect("%}");
      }
    }
    expect("{%");
    return block;
  }

  /// Closes the present tag, and reads the block that it opens.
  Node body(Words ends) {
    expect("%}");
    return block(ends);
  }

  /// A body with a scope of its own, which no loop control can leave.
  Node closed_body(std::string_view end) {
    const bool in_loop = std::exchange(in_loop_, false);
    Node block = body({end});
    expect(end);
    in_loop_ = in_loop;
    return block;
  }

  Node statement() {
    const std::string word = name();
    if (word == "if") {
      return if_statement();
    }
    if (word == "for") {
      return for_statement();
    }
    if (word == "set") {
      return set_statement();
    }
    if (word == "macro") {
      return macro_statement();
    }
    if (word == "filter") {
      return node(Type::Print, {}, capture("endfilter", true));
    }
    if (word == "generation") {  // marks the assistant's part, for training
      return node(Type::Print, {}, capture("endgeneration"));
    }
    if (word == "break" || word == "continue") {
      check(in_loop_, "'{}' is outside a loop", word);
      return node(word == "break" ? Type::Break : Type::Continue);
    }
    check(!word.starts_with("end") && word != "else" && word != "elif", "unexpected '{}'", word);
    fail("the statement '{}' is not supported", word);
  }

  Node if_statement() {
    Node result = node(Type::If);
    do {
      adopt(result, expression());
      adopt(result, body({"endif", "elif", "else"}));
    } while (accept("elif"));
    if (accept("else")) {
      adopt(result, literal(true));
      adopt(result, body({"endif"}));
    }
    expect("endif");
    return result;
  }

  Node for_statement() {
    Node result = node(Type::For, {}, targets());
    expect("in");
    adopt(result, tuple_of([&] { return disjunction(); }));
    adopt(result, accept("if") ? expression() : literal(true));
    check(!at("recursive"), "recursive loops are not supported");
    const bool in_loop = std::exchange(in_loop_, true);
    adopt(result, body({"endfor", "else"}));
    in_loop_ = in_loop;
    adopt(result, accept("else") ? body({"endfor"}) : node(Type::Block));
    expect("endfor");
    return result;
  }

  Node set_statement() {
    Node target = targets();
    if (target.type == Type::Variable && accept(".")) {
      target = attribute(std::move(target));
    }
    return node(Type::Set, {}, std::move(target), accept("=") ? expressions() : capture("endset"));
  }

  Node macro_statement() {
    Node result = node(Type::Macro, name());
    expect("(");
    separated(")", [&] {
      Node parameter = node(Type::Keyword, name());
      adopt(parameter, accept("=") ? expression() : literal());
      adopt(result, std::move(parameter));
    });
    adopt(result, closed_body("endmacro"));
    return result;
  }

  /// A body as a value, passed through the filters that its opening tag names.
  Node capture(std::string_view end, bool starts_with_filter = false) {
    std::vector<Node> filters;
    while (std::exchange(starts_with_filter, false) || accept("|")) {
      filters.push_back(filter(literal()));
    }
    Node result = node(Type::Capture, {}, closed_body(end));
    for (Node& filter : filters) {
      Node applied = node(Type::Filter, filter.name, std::move(result));
      for (size_t i = 1; i < filter.children.size(); ++i) {
        adopt(applied, std::move(filter.children[i]));
      }
      result = std::move(applied);
    }
    return result;
  }

  /// One element, or a Tuple if a comma follows it.
  template <class Element>
  Node tuple_of(Element element) {
    Node first = element();
    if (!at(",")) {
      return first;
    }
    Node tuple = node(Type::Tuple, {}, std::move(first));
    while (accept(",") && !at_any({")", "}}", "%}", "in", "="})) {
      adopt(tuple, element());
    }
    return tuple;
  }

  Node targets() {
    const Level level = deeper();
    return tuple_of([&] {
      if (!accept("(")) {
        return node(Type::Variable, name());
      }
      Node inner = targets();
      expect(")");
      return inner;
    });
  }

  Node expressions() {
    return tuple_of([&] { return expression(); });
  }

  Node expression() {
    const Level level = deeper();
    Node result = disjunction();
    while (accept("if")) {
      Node condition = disjunction();
      result = node(Type::Conditional, {}, std::move(condition), std::move(result),
                    accept("else") ? expression() : literal());
    }
    return result;
  }

  Node disjunction() {
    Node result = conjunction();
    while (accept("or")) {
      result = node(Type::Or, {}, std::move(result), conjunction());
    }
    return result;
  }

  Node conjunction() {
    Node result = negation();
    while (accept("and")) {
      result = node(Type::And, {}, std::move(result), negation());
    }
    return result;
  }

  Node negation() {
    if (!accept("not")) {
      return comparison();
    }
    const Level level = deeper();
    return node(Type::Not, {}, negation());
  }

  Node comparison() {
    Node result = node(Type::Comparison, {}, arithmetic(0));
    while (at_any({"==", "!=", "<", "<=", ">", ">=", "in"}) || (at("not") && at("in", 1))) {
      std::string op = accept("not") ? "not " : "";
      op += take();
      adopt(result, node(Type::Keyword, std::move(op), arithmetic(0)));
    }
    return std::move(result.children.size() > 1 ? result : result.children[0]);
  }

  Node arithmetic(size_t level) {
    if (level == kArithmetic.size()) {
      return filtered(unary());
    }
    Node result = arithmetic(level + 1);
    while (at_any(kArithmetic[level])) {
      std::string op = take();
      result = node(Type::Arithmetic, std::move(op), std::move(result), arithmetic(level + 1));
    }
    return result;
  }

  Node unary() {
    if (!at_any({"-", "+"})) {
      return postfix(primary());
    }
    const Level level = deeper();
    std::string op = take();
    return node(Type::Arithmetic, std::move(op), literal(int64_t{0}), unary());
  }

  Node filtered(Node operand) {
    while (at_any({"|", "is"})) {
      operand = take() == "|" ? filter(std::move(operand)) : test(std::move(operand));
    }
    return operand;
  }

  Node filter(Node operand) {
    Node result = node(Type::Filter, name(), std::move(operand));
    return accept("(") ? arguments(std::move(result)) : std::move(result);
  }

  Node test(Node operand) {
    const bool negated = accept("not");
    Node result = node(Type::Test, name(), std::move(operand));
    if (accept("(")) {
      result = arguments(std::move(result));
    } else if (at_any({"[", "{"}) ||
               (!at(Lexeme::Type::Symbol) && !at_any({"else", "or", "and"}))) {
      adopt(result, postfix(primary()));
    }
    return negated ? node(Type::Not, {}, std::move(result)) : std::move(result);
  }

  Node arguments(Node call) {
    separated(")", [&] {
      check(!at_any({"*", "**"}), "unpacking arguments with '{}' is not supported", peek().text);
      if (at("=", 1)) {
        std::string keyword = name();
        expect("=");
        adopt(call, node(Type::Keyword, std::move(keyword), expression()));
      } else {
        adopt(call, expression());
      }
    });
    return call;
  }

  Node attribute(Node object) {
    std::string key = name();
    return node(Type::Item, key, std::move(object), literal(from_utf8(key)));
  }

  Node postfix(Node object) {
    while (true) {
      if (accept("[")) {
        object = subscript(std::move(object));
      } else if (accept("(")) {
        object = arguments(node(Type::Call, {}, std::move(object)));
      } else if (!accept(".")) {
        return object;
      } else if (at(Lexeme::Type::Number)) {
        object = node(Type::Item, {}, std::move(object), number());
      } else if (at("(", 1)) {
        object = node(Type::Method, name(), std::move(object));
        expect("(");
        object = arguments(std::move(object));
      } else {
        object = attribute(std::move(object));
      }
    }
  }

  Node subscript(Node object) {
    const auto bound = [&] { return at_any({":", "]"}) ? literal() : expression(); };
    Node result = node(Type::Item, {}, std::move(object), bound());
    if (accept(":")) {
      result.type = Type::Slice;
      adopt(result, bound());
      adopt(result, accept(":") ? bound() : literal());
    }
    expect("]");
    return result;
  }

  Node number() {
    const std::string digits = take();
    if (digits.find_first_of(".eE") == std::string::npos) {
      int64_t value = 0;
      const auto read = std::from_chars(digits.data(), digits.data() + digits.size(), value);
      if (read.ec == std::errc()) return literal(value);
    } else if (const std::optional<double> value = parse_real(digits)) {
      return literal(*value);
    }
    fail("the number {} is out of range", digits);
  }

  Node word() {
    std::string text = take();
    if (text == "true" || text == "True" || text == "false" || text == "False") {
      return literal(text[1] == 'r');
    }
    return text == "none" || text == "None" ? literal(nullptr) : node(Type::Variable, text);
  }

  Node primary() {
    if (at(Lexeme::Type::Name)) {
      return word();
    }
    if (at(Lexeme::Type::Number)) {
      return number();
    }
    if (at(Lexeme::Type::String)) {
      std::string text;
      while (at(Lexeme::Type::String)) {
        text += take();
      }
      return literal(from_utf8(text));
    }
    Node result;
    if (accept("(")) {
      result = at(")") ? node(Type::Tuple) : expressions();
      expect(")");
    } else if (accept("[")) {
      result = node(Type::List);
      separated("]", [&] { adopt(result, expression()); });
    } else if (accept("{")) {
      result = node(Type::Dict);
      separated("}", [&] {
        adopt(result, expression());
        expect(":");
        adopt(result, expression());
      });
    } else {
      unexpected("an expression");
    }
    return result;
  }

  std::vector<Lexeme> lexemes_;
  size_t next_ = 0;
  int depth_ = 0;
  bool in_loop_ = false;
};

}  // namespace

Node parse(std::string_view source) {
  check(source.size() <= kMaxSourceBytes, "it has {} bytes; the limit is {}", source.size(),
        kMaxSourceBytes);
  reset_work();
  return Parser(source).run();
}

}  // namespace packdot::jinja
