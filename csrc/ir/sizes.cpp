#include "ir/sizes.h"

#include "support/containers.h"
#include "support/error.h"

namespace fuser {

Expr Sizes::addSymbol(int64_t value, int64_t low, int64_t high) {
  symbols_.push_back(Expr::symbol(str("s", symbols_.size()), {low, high}));
  values_.emplace(symbols_.back(), value);
  return symbols_.back();
}

int Sizes::addArgument(Number value) {
  arguments_.push_back(value);
  return count(arguments_) - 1;
}

int64_t Sizes::current(const Expr& value) const {
  return evaluate(value, [&](const Expr& symbol) {
    const auto found = values_.find(symbol);
    FUSER_ASSERT(found != values_.end(), symbol, " is not a size");
    return found->second;
  });
}

void Sizes::guard(const Expr& condition) {
  if (!condition.isConstant() && guarded_.insert(condition).second) guards_.push_back(condition);
}

bool Sizes::holds(const Expr& condition) {
  const bool answer = current(condition) != 0;
  guard(answer ? condition : 1 - condition);
  return answer;
}

bool Sizes::isEqual(const Expr& a, const Expr& b) { return a == b || holds(equal(a, b)); }
bool Sizes::isLess(const Expr& a, const Expr& b) { return holds(less(a, b)); }

int64_t Sizes::pin(const Expr& value) {
  const int64_t answer = current(value);
  guard(equal(value, answer));
  return answer;
}

Number Sizes::pinArgument(int position) {
  pinned_.emplace_back(position, arguments_.at(position));
  return arguments_[position];
}

int64_t Sizes::atMost(const Expr& value, int marks) {
  if (value.isConstant()) return value.constant();
  const int64_t step = std::max<int64_t>(powerOfTwoAtLeast(current(value)) / 2 / marks, 1);
  const int64_t bound = roundUp(current(value), step);
  guard(both(less(bound - step, value), lessEqual(value, bound)));
  return bound;
}

Expr Sizes::extent(const Expr& value) { return isLess(value, 2) ? pin(value) : value; }

}  // namespace fuser
