#include "lowering/deferred_epilogue.h"

#include "lowering/prefetches.h"
#include "lowering/vectorize.h"

namespace fuser {

void interleaveWithMainloop(KernelIr& epilogue, int staged) {
  using Kind = Statement::Kind;
  const auto isLoad = [&](const Tensor& tensor) {
    return tensor.op.kind == OpKind::Read && tensor.operands[0]->layout.buffer != staged;
  };
  const auto loads = [&](const Statement& statement) {
    return anyStatement(statement, [&](const Statement& part) {
      return part.target.tensor != nullptr && isLoad(*part.target.tensor);
    });
  };
  // Only at the top are all the lanes together, as a wgmma needs them.
  for (Statement& loop : epilogue.body) {
    if (loop.kind != Kind::For || loop.unroll == Statement::Unroll::Always) continue;
    loop.unroll = Statement::Unroll::Never;
    std::vector<Statement>& body = loop.body;
    if (const auto last = std::find_if(body.rbegin(), body.rend(), loads); last != body.rend()) {
      const Statement next = substitute(loop, loop.index, loop.index + 1);
      body.insert(last.base(), {{.kind = Kind::If,
                                 .condition = less(loop.index + 1, loop.extent),
                                 .body = prefetchesOf(*epilogue.fusion, next.body, isLoad)},
                                {.kind = Kind::Multiply}});
    }
    body.insert(body.begin(), {.kind = Kind::Multiply});
  }
}

}  // namespace fuser
