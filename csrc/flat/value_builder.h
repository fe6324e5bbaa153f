// Appends values to a flat fusion. A value that is there already is not added again.
#pragma once

#include <unordered_map>

#include "flat/flat_fusion.h"

namespace fuser {

class ValueBuilder {
 public:
  explicit ValueBuilder(FlatFusion& flat) : flat_(flat) {}

  int statement = -1;  // stamped on each new value

  // Works out the axes that it varies along.
  int add(FlatValue value);
  int constant(Number number, Type type);
  // The condition, as a bool.
  int truth(const Expr& condition);
  int math(Math function, std::vector<int> operands, Type type);

 private:
  FlatFusion& flat_;
  std::unordered_multimap<size_t, int> byHash_;
};

// Whether it is 0, and not -0.
bool isPositiveZero(const Number& number);

}  // namespace fuser
