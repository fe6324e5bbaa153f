#include "scheduler/tools/caching.h"

#include <algorithm>

#include "ir/ops.h"
#include "support/error.h"

namespace fuser {
namespace {

Tensor* stage(Tensor& tensor, Memory memory) {
  FUSER_CHECK(tensor.inlinePosition == 0, "cache(", tensor.name(), "): it is inlined already");
  FUSER_CHECK(tensor.memory != Memory::Global || !tensor.hasLoops(), "cache(", tensor.name(),
              "): it is a store, which nothing reads");
  Tensor* cache = copy(&tensor);
  cache->memory = memory;
  cache->statement = tensor.statement;
  return cache;
}

}  // namespace

Tensor* cacheAfter(Tensor& tensor, Memory memory) {
  Tensor* cache = stage(tensor, memory);
  for (Tensor& consumer : tensor.fusion.tensors()) {
    if (&consumer != cache) std::ranges::replace(consumer.operands, &tensor, cache);
  }
  return cache;
}

Tensor* cacheOperand(Tensor& consumer, int operand, Memory memory) {
  return consumer.operands.at(operand) = stage(*consumer.operands[operand], memory);
}

SharedTile routeThroughShared(Tensor& access) {
  if (access.op.kind == OpKind::Read) {
    access.memory = Memory::Shared;
    return {&access, cacheAfter(access, Memory::Local)};
  }
  Tensor* tile = cacheOperand(access, 0, Memory::Shared);
  tile->type = access.type;
  return {tile, cacheOperand(access, 0, Memory::Local)};
}

Domain idsLike(const Tensor& tensor, const Domain& like, const IdGraph& exact) {
  const Domain ids = tensor.allIds();
  Domain own;
  for (const Id* other : like) {
    const auto found = std::ranges::find_if(
        ids, [&](const Id* id) { return other != nullptr && exact.mapped(id, other); });
    own.push_back(found == ids.end() ? nullptr : *found);
  }
  return own;
}

}  // namespace fuser
