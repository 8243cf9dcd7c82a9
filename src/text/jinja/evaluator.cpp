#include "text/jinja/evaluator.h"

#include <algorithm>
#include <span>

#include "core/check.h"
#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace packdot::jinja {
namespace {

using Type = Node::Type;

/// Bounds the stack, however deep the macros and the expressions within them.
constexpr int kMaxFrames = 10 * kMaxNesting;

enum class Flow : uint8_t { Next, Break, Continue };

/// The variables of the template, a macro call or one turn of a loop.
struct Scope {
  const Scope* outer = nullptr;
  Variables variables;
  /// In a turn of a loop, what it goes over and where it is.
  const List* elements = nullptr;
  int64_t index = 0;

  /// The place of a variable, or the number of variables.
  size_t position(std::string_view name) const {
    spend((1 + variables.size()) * (2 + name.size() / 8));
    return std::ranges::find(variables, name, &Variables::value_type::first) - variables.begin();
  }

  void set(std::string_view name, Value value) {
    const size_t at = position(name);
    variables.resize(std::max(variables.size(), at + 1));
    variables[at] = {name, std::move(value)};
  }

  /// An attribute of Jinja's `loop`.
  Value loop(std::string_view name) const {
    const auto size = int64_t{std::ssize(*elements)};
    const auto at = [&](int64_t i) { return i >= 0 && i < size ? (*elements)[i] : Value(); };
    if (name == "index0") return index;
    if (name == "index") return index + 1;
    if (name == "first") return index == 0;
    if (name == "last") return index == size - 1;
    if (name == "length") return size;
    if (name == "revindex0") return size - index - 1;
    if (name == "revindex") return size - index;
    if (name == "previtem") return at(index - 1);
    if (name == "nextitem") return at(index + 1);
    fail("'loop.{}' is not supported", name);
  }
};

class Evaluator {
 public:
  explicit Evaluator(Variables variables) : globals_{.variables = std::move(variables)} {}

  Text run(const Node& block) {
    Text out;
    try {
      execute(block, globals_, out);
    } catch (const Error& error) {
      fail("line {}: {}", line_, error.what());
    }
    return out;
  }

 private:
  Level enter(const Node& node) {
    line_ = node.line;
    spend(kStepCost);
    return {frames_, kMaxFrames, "macros and their expressions"};
  }

  Flow execute(const Node& node, Scope& scope, Text& out) {
    const Level level = enter(node);
    switch (node.type) {
      case Type::Block:
        for (const Node& statement : node.children) {
          if (const Flow flow = execute(statement, scope, out); flow != Flow::Next) {
            return flow;
          }
        }
        break;
      case Type::If:
        for (size_t i = 0; i < node.children.size(); i += 2) {
          if (evaluate(node[i], scope).truthy()) {
            return execute(node[i + 1], scope, out);
          }
        }
        break;
      case Type::For: return loop(node, scope, out);
      case Type::Set: assign(node[0], evaluate(node[1], scope), scope); break;
      case Type::Macro:
        check(&scope == &globals_, "a macro inside a loop or another macro is not supported");
        scope.set(node.name, Function{node.name, &node});
        break;
      case Type::Break: return Flow::Break;
      case Type::Continue: return Flow::Continue;
      default: print(evaluate(node[0], scope), out);
    }
    return Flow::Next;
  }

  void assign(const Node& target, Value value, Scope& scope) {
    spend(kStepCost);
    if (target.type == Type::Variable) {
      scope.set(target.name, std::move(value));
    } else if (target.type == Type::Item) {
      evaluate(target[0], scope).assign(target[1].value, std::move(value));
    } else {
      const Value parts = value.elements();
      check(parts.list().size() == target.children.size(), "cannot unpack {} values into {} names",
            parts.list().size(), target.children.size());
      for (size_t i = 0; i < target.children.size(); ++i) {
        assign(target[i], parts.list()[i], scope);
      }
    }
  }

  Flow loop(const Node& node, const Scope& scope, Text& out) {
    const Value all = evaluate(node[1], scope).elements();
    List elements;
    for (const Value& element : all.list()) {
      Scope trial{.outer = &scope};
      assign(node[0], element, trial);
      if (evaluate(node[2], trial).truthy()) {
        elements.push_back(element);
      }
    }
    if (elements.empty()) {
      Scope otherwise{.outer = &scope};
      return execute(node[4], otherwise, out);
    }
    for (int64_t index = 0; index < std::ssize(elements); ++index) {
      Scope turn{.outer = &scope, .elements = &elements, .index = index};
      assign(node[0], elements[index], turn);
      if (execute(node[3], turn, out) == Flow::Break) {
        break;
      }
    }
    return Flow::Next;
  }

  static Value look_up(std::string_view name, const Scope& innermost) {
    for (const Scope* scope = &innermost; scope != nullptr; scope = scope->outer) {
      if (const size_t at = scope->position(name); at < scope->variables.size()) {
        return scope->variables[at].second;
      }
      check(scope->elements == nullptr || name != "loop",
            "'loop' is supported only before an attribute, as in 'loop.index'");
    }
    return find_function(name) != nullptr ? Value(Function{name}) : Undefined{name};
  }

  /// The turn of a loop that an Item asks about, if it is an attribute of `loop`.
  static const Scope* turn_of(const Node& item, const Scope* scope) {
    if (item.name.empty() || item[0].type != Type::Variable || item[0].name != "loop") {
      return nullptr;
    }
    while (scope != nullptr && scope->elements == nullptr) {
      scope = scope->outer;
    }
    return scope;
  }

  Arguments arguments(const Node& call, const Scope& scope) {
    Arguments arguments;
    for (const Node& argument : std::span(call.children).subspan(1)) {
      if (argument.type == Type::Keyword) {
        arguments.named.emplace_back(argument.name, evaluate(argument[0], scope));
      } else {
        arguments.positional.push_back(evaluate(argument, scope));
      }
    }
    return arguments;
  }

  Value call_macro(const Node& macro, const Arguments& arguments) {
    const Level level(macro_depth_, kMaxMacroDepth, "macro calls");
    const auto parameters = std::span(macro.children).first(macro.children.size() - 1);
    std::vector<std::string_view> names(parameters.size());
    std::ranges::transform(parameters, names.begin(), &Node::name);
    List values(names.size());
    arguments.bind(names, values);
    Scope scope{.outer = &globals_};
    for (size_t i = 0; i < names.size(); ++i) {
      scope.set(names[i], values[i].defined() ? values[i] : evaluate(parameters[i][0], scope));
    }
    return capture(macro.children.back(), scope);
  }

  Value capture(const Node& block, const Scope& outer) {
    Scope scope{.outer = &outer};
    Text out;
    execute(block, scope, out);
    return out;
  }

  /// Evaluates a Call, Method, Filter or Test.
  Value call(const Node& node, const Scope& scope) {
    const Value self = evaluate(node[0], scope);
    const Arguments rest = arguments(node, scope);
    switch (node.type) {
      case Type::Method: return call_method(node.name, self, rest);
      case Type::Filter: return call_filter(node.name, self, rest);
      case Type::Test: return call_test(node.name, self, rest);
      default:
        const Function& function = self.function();
        return function.macro != nullptr ? call_macro(*function.macro, rest)
                                         : find_function(function.name)({}, rest);
    }
  }

  /// Evaluates a node that needs the values of all its children.
  Value combine(const Node& node, const Scope& scope) {
    List values;
    values.reserve(node.children.size());
    for (const Node& child : node.children) {
      values.push_back(evaluate(child, scope));
    }
    switch (node.type) {
      case Type::Item: return item(values[0], values[1], {node.name});
      case Type::Slice: return slice(values[0], values[1], values[2], values[3]);
      case Type::Not: return !values[0].truthy();
      case Type::Arithmetic: return arithmetic(node.name, values[0], values[1]);
      case Type::List: return values;
      case Type::Tuple: return {std::move(values), Kind::Tuple};
      default:
        Dict dict;
        for (size_t i = 0; i < values.size(); i += 2) {
          put(dict, values[i], values[i + 1]);
        }
        return dict;
    }
  }

  bool compare_chain(const Node& node, const Scope& scope) {
    Value left = evaluate(node[0], scope);
    for (const Node& step : std::span(node.children).subspan(1)) {
      Value right = evaluate(step[0], scope);
      if (!compare(step.name, left, right)) {
        return false;
      }
      left = std::move(right);
    }
    return true;
  }

  Value evaluate(const Node& node, const Scope& scope) {
    const Level level = enter(node);
    switch (node.type) {
      case Type::Literal: return node.value;
      case Type::Variable: return look_up(node.name, scope);
      case Type::Call:
      case Type::Method:
      case Type::Filter:
      case Type::Test: return call(node, scope);
      case Type::And:
      case Type::Or: {
        const Value left = evaluate(node[0], scope);
        return left.truthy() == (node.type == Type::Or) ? left : evaluate(node[1], scope);
      }
      case Type::Comparison: return compare_chain(node, scope);
      case Type::Conditional:
        return evaluate(node[evaluate(node[0], scope).truthy() ? 1 : 2], scope);
      case Type::Capture: return capture(node[0], scope);
      case Type::Item: {
        const Scope* turn = turn_of(node, &scope);
        return turn != nullptr ? turn->loop(node.name) : combine(node, scope);
      }
      default: return combine(node, scope);
    }
  }

  Scope globals_;
  int line_ = 1;
  int frames_ = 0;
  int macro_depth_ = 0;
};

}  // namespace

Text render(const Node& block, const std::function<Variables()>& variables) {
  reset_work();
  return Evaluator(variables()).run(block);
}

}  // namespace packdot::jinja
