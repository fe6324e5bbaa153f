// Turning the innermost loop of a load or a store into wide accesses.
//
// Each tensor gets the widest access that its own address proves contiguous and aligned, so a
// schedule may ask for vectors anywhere. A vector that a predicate might cut is tested as a whole,
// and taken element by element if that fails.
#pragma once

#include "lowering/kernel_ir.h"

namespace fuser {

// `loop` is a For around the statements of one tensor. Returns what should run instead.
std::vector<Statement> vectorize(Statement loop, KernelIr& kernel);

// The statement with `symbol` replaced everywhere.
Statement substitute(Statement statement, const Expr& symbol, const Expr& value);

}  // namespace fuser
