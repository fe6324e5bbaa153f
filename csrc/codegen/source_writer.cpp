#include "codegen/source_writer.h"

#include "support/containers.h"
#include "support/error.h"

namespace fuser {

using Kind = Expr::Kind;

void SourceWriter::lineIn(int depth, const std::string& text) {
  scopes_[depth].text.append(2 * static_cast<size_t>(depth + 1), ' ').append(text).append("\n");
}

void SourceWriter::line(const std::string& text) { lineIn(count(scopes_) - 1, text); }
void SourceWriter::open(const std::string& head) { scopes_.push_back({head}); }

void SourceWriter::openElse() {
  scopes_.back().names.clear();
  scopes_.back().text.append(2 * (scopes_.size() - 1), ' ').append("} else {\n");
}

void SourceWriter::close() {
  const Scope scope = std::move(scopes_.back());
  scopes_.pop_back();
  line(scope.head.empty() ? "{" : scope.head + " {");
  scopes_.back().text += scope.text;
  line("}");
}

void SourceWriter::bind(const Expr& symbol, const std::string& name) {
  scopes_.back().names[symbol] = name;
}

std::string SourceWriter::freshName(const std::string& stem) {
  return stem + std::to_string(counters_[stem]++);
}

int SourceWriter::depthOf(const Expr& expr) const {
  int depth = kHost;
  for (const Expr& operand : expr.operands()) depth = std::max(depth, depthOf(operand));
  if (!expr.limit()) return depth;
  for (depth = count(scopes_) - 1; !scopes_[depth].names.contains(expr); --depth) {
    FUSER_ASSERT(depth > 0, expr, " is used outside its loop");
  }
  return depth;
}

std::string SourceWriter::named(const Expr& expr) {
  if (expr.isConstant()) return std::to_string(expr.constant());
  const int depth = depthOf(expr);
  if (depth == kHost) {
    appendUnique(parameters_, expr);
    return str("n", indexOf(parameters_, expr));
  }
  if (const auto found = scopes_[depth].names.find(expr); found != scopes_[depth].names.end())
    return found->second;
  const std::string value = spell(expr);
  const bool truth = expr.kind() == Kind::Negative || expr.kind() == Kind::All;
  std::string name = freshName(truth ? "p" : "k");
  lineIn(depth, str("const ", truth ? "bool " : "Index ", name, " = ", value, ";"));
  return scopes_[depth].names[expr] = name;
}

std::string SourceWriter::index(const Expr& expr) {
  return expr.operands().empty() || depthOf(expr) < count(scopes_) - 1 ? named(expr) : spell(expr);
}

std::string SourceWriter::factor(const Expr& expr) {
  return expr.kind() == Kind::Product && depthOf(expr) != kHost ? spell(expr) : named(expr);
}

std::string SourceWriter::term(const Expr& body, int64_t scale) {
  return scale == 1 ? factor(body) : str(scale, " * ", factor(body));
}

std::string SourceWriter::sum(const Expr& expr) {
  // What an outer scope can compute goes first, as one name, and the constant last: the compiler
  // then folds each unrolled access into one base and an offset.
  const int depth = depthOf(expr);
  Expr outer = 0;
  std::vector<std::pair<int64_t, Expr>> terms;
  for (int i = 0; i < count(expr.operands()); ++i) {
    const Expr& body = expr.operands()[i];
    if (depthOf(body) < depth) {
      outer = outer + body * expr.coefficients()[i];
    } else {
      terms.emplace_back(expr.coefficients()[i], body);
    }
  }
  std::ranges::stable_sort(terms, std::greater<>(), [](const auto& entry) { return entry.first; });
  std::string text = outer == 0 ? "" : factor(outer);
  const auto append = [&](int64_t scale, const std::string& magnitude) {
    text += (scale < 0 ? (text.empty() ? "-" : " - ") : (text.empty() ? "" : " + ")) + magnitude;
  };
  for (const auto& [scale, body] : terms) append(scale, term(body, std::abs(scale)));
  if (expr.constant() != 0) append(expr.constant(), std::to_string(std::abs(expr.constant())));
  return text;
}

std::string SourceWriter::comparison(const Expr& difference) {
  Expr bound = difference.kind() == Kind::Sum ? -difference.constant() : 0;
  for (int i = 0; difference.kind() == Kind::Sum && i < count(difference.operands()); ++i) {
    const Expr& body = difference.operands()[i];
    if (depthOf(body) == kHost) bound = bound - body * difference.coefficients()[i];
  }
  const Expr moving = difference + bound;
  const bool falls =
      moving.range().high <= 0 ||
      std::ranges::count_if(moving.coefficients(), [](int64_t scale) { return scale < 0; }) * 2 >
          count(moving.coefficients());
  const std::string left = index(falls ? -moving : moving);
  return falls ? str(left, " >= ", named(1 - bound)) : str(left, " < ", named(bound));
}

std::string SourceWriter::spell(const Expr& expr) {
  const std::vector<Expr>& operands = expr.operands();
  std::vector<std::string> parts;
  switch (expr.kind()) {
    case Kind::Sum:
      return sum(expr);
    case Kind::Product: {
      Expr sizes = 1;
      for (const Expr& operand : operands) {
        if (depthOf(operand) == kHost) {
          sizes = sizes * operand;
        } else {
          parts.push_back(named(operand));
        }
      }
      if (sizes != 1) parts.push_back(named(sizes));
      return join(parts, " * ");
    }
    case Kind::Negative:
      return comparison(operands[0]);
    case Kind::All:
      for (const Expr& operand : operands) parts.push_back(index(operand));
      std::ranges::sort(parts);
      return join(parts, " && ");
    default:
      break;
  }
  const std::string a = named(operands[0]);
  const std::string b = named(operands[1]);
  if (expr.kind() == Kind::Max) return str("indexMax(", a, ", ", b, ")");
  if (expr.kind() == Kind::Xor) return str("(", a, " ^ ", b, ")");
  const bool divides = expr.kind() == Kind::Div;
  if (operands[0].range().low < 0) return str(divides ? "floorDiv(" : "floorMod(", a, ", ", b, ")");
  // Without a sign to fix, dividing by a constant is a shift or a multiplication.
  return str("Index(Unsigned(", a, divides ? ") / " : ") % ", b, ")");
}

}  // namespace fuser
