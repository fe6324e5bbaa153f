// Lines of CUDA in nested scopes, and index expressions printed into them.
//
// A part of an index that does not change in the current loop gets a name, in the outermost scope
// that knows its symbols. A part made of sizes alone becomes a kernel parameter, which the host
// computes: kernels for [s0, s1, 4096] and for [s0, 4096] then have the same source.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "ir/expr.h"

namespace fuser {

class SourceWriter {
 public:
  void line(const std::string& text);
  // `head {`, `} else {` and `}`. Names made inside are forgotten at the end.
  void open(const std::string& head);
  void openElse();
  void close();
  // Gives an index symbol its name in the current scope.
  void bind(const Expr& symbol, const std::string& name);
  std::string freshName(const std::string& stem);

  // May add lines to any open scope, ahead of the scope that it is used in.
  std::string index(const Expr& expr);

  const std::vector<Expr>& sizeParameters() const { return parameters_; }  // n0, n1, ...
  const std::string& text() const { return scopes_[0].text; }

 private:
  struct Scope {
    std::string head;
    std::string text;
    std::unordered_map<Expr, std::string> names;
  };
  static constexpr int kHost = -1;

  int depthOf(const Expr& expr) const;
  void lineIn(int depth, const std::string& text);
  std::string named(const Expr& expr);
  std::string factor(const Expr& expr);
  std::string spell(const Expr& expr);
  std::string sum(const Expr& expr);
  std::string term(const Expr& body, int64_t scale);
  std::string comparison(const Expr& difference);

  std::vector<Scope> scopes_ = {{}};
  std::vector<Expr> parameters_;
  std::unordered_map<std::string, int> counters_;
};

}  // namespace fuser
