// Our own random ops, which are pure functions of a seed.
#include "program/op_call.h"

namespace fuser {
namespace {

// Four neighbours take the four words of one Philox block.
Term draw(const OpCall& call, const Shape& shape, const Expr& stream) {
  const ProgramValue seed = call.tensor(call.find("seed"));
  FUSER_SUPPORTED(seed.dtype() == DType::Int64 && product(seed.shape()) == 1,
                  "the seed is not one int64");
  const auto ofPosition = [&](Expr (*formula)(const Expr&)) {
    return iota(call.fusion, shape, [&](const std::vector<Expr>& indices) {
      Expr position = 0;
      for (int i = 0; i < count(shape); ++i) position = position * shape[i] + indices[i];
      return formula(position);
    });
  };
  return math(Math::Uniform, {reshape(seed.tensor, {}), sizeValue(call.fusion, stream),
                              ofPosition([](const Expr& position) { return position / 4; }),
                              ofPosition([](const Expr& position) { return position % 4; }),
                              constant(call.fusion, 1.0, DType::Float)});
}

void dropout(OpCall& call) {
  const ProgramValue input = call.tensor(0);
  const double literal = call.literal(2).value_or(0);
  FUSER_SUPPORTED(literal >= 0 && literal <= 1, "p is not a probability");
  const Term kept = draw(call, input.shape(), 0) >= call.widened(2, DType::Float);
  const Term scale = 1 / (1 - call.widened(2, input.dtype()));
  const std::vector<int> order = call.requestedOrder(input);
  call.yield(call.floating(0) * where(kept, scale, 0), input.dtype(), order);
  call.yield(kept, DType::Bool, order);
}

}  // namespace

void addRandomOps(OpTable& t) {
  t.add("fuser.uniform.default", "seed, size, stream=0",
        [](OpCall& call) { call.yield(draw(call, call.shape(1), call.integer(2)), DType::Float); });
  t.add("fuser.dropout.default", "input, seed, p", {.resultCount = 2}, dropout);
}

}  // namespace fuser
