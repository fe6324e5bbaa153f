// Scans. Their results are row-major.
#include <algorithm>

#include "ir/combiner.h"
#include "program/op_call.h"
#include "program/translate.h"

namespace fuser {
namespace {

// Whether each element is all that it is scanned with.
bool hasNothingToScan(const Tensor* tensor, int axis) {
  return tensor->rank() == 0 || tensor->extent(axis) == 1 || isEmpty(tensor);
}

OpDefinition::Translation accumulate(Reducer reducer) {
  return [=](OpCall& call) {
    const ProgramValue self = call.tensor(0);
    const int axis = call.axis(1, self.rank());
    const DType dtype =
        call.dtype(2).value_or(isFloating(self.dtype()) ? self.dtype() : DType::Int64);
    FUSER_SUPPORTED(dtype != DType::Bool, "it does not give bool");
    Tensor* x =
        (dtype == self.dtype() ? call.widened(self, dtype) : call.rounded(self, dtype)).get();
    call.yield(hasNothingToScan(x, axis) ? x : scan(reducer, x, axis), dtype);
  };
}

OpDefinition::Translation extreme(Reducer ofValues, Reducer withPositions) {
  return [=](OpCall& call) {
    const ProgramValue self = call.tensor(0);
    const int axis = call.axis(1, self.rank());
    Term values = call.rounded(self, self.dtype());
    Term positions = full(call.fusion, self.shape(), int64_t{0}, DType::Int64);
    if (!hasNothingToScan(self.tensor, axis) && call.isUsed(1)) {
      Tensor* found =
          scan(withPositions,
               (self.dtype() == DType::Bool ? as(values, DType::Int32) : values).get(), axis);
      values = field(found, 0);
      positions = -Term(field(found, 1));
    } else if (!hasNothingToScan(self.tensor, axis)) {
      values = scan(ofValues, values.get(), axis);
    }
    call.yield(values, self.dtype());
    call.yield(positions, DType::Int64);
  };
}

void logSumExp(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  const int axis = call.axis(1, self.rank());
  const Term x = call.floating(0);
  if (hasNothingToScan(self.tensor, axis)) return call.yield(x, self.dtype());
  Tensor* state = scan(Reducer::MaxSum, x.get(), axis);
  const Term maximum = field(state, 0);
  call.yield(where(isInfinite(maximum), maximum, compute(Math::Log, {field(state, 1)}) + maximum),
             self.dtype());
}

std::shared_ptr<const Combiner> translateCombiner(const OpCall& call,
                                                  const std::vector<DType>& fields) {
  Program program = parseInlineProgram(call.text(2));
  program.defaultDType = call.defaultDType();
  FUSER_SUPPORTED(program.tensors.size() == 2 * fields.size() && program.scalars.empty() &&
                      program.outputs.size() == fields.size() && program.writtenCount == 0,
                  "the function does not take two elements and give one");
  const auto combiner = std::make_shared<Combiner>();
  std::vector<Tensor*> inputs;
  for (size_t i = 0; i < program.tensors.size(); ++i) {
    inputs.push_back(combiner->fusion.addInput(
        {.role = Buffer::Role::Input, .type = computeType(fields[i % fields.size()])}));
  }
  translate(program, combiner->fusion, inputs, {});
  for (const Tensor* tensor : combiner->fusion.sorted()) {
    constexpr std::array kPointwise = {OpKind::Input, OpKind::Constant, OpKind::Math, OpKind::Cast,
                                       OpKind::BitCast};
    FUSER_SUPPORTED(
        tensor->rank() == 0 && (contains(kPointwise, tensor->op.kind) || isView(tensor->op.kind)),
        "the function is not pointwise");
  }
  return combiner;
}

void associativeScan(OpCall& call) {
  const std::vector<ProgramValue> inputs = call.tensors(0);
  // One dtype holds every field. A bool is 0 or 1 in it.
  DType common = DType::Bool;
  std::vector<DType> dtypes;
  for (const ProgramValue& input : inputs) {
    FUSER_SUPPORTED(input.tensor && input.rank() > 0 && input.rank() == inputs[0].rank(),
                    "the inputs differ in rank");
    for (int i = 0; i < input.rank(); ++i)
      FUSER_SUPPORTED(call.sizes.isEqual(input.tensor->extent(i), inputs[0].tensor->extent(i)),
                      "the inputs differ in shape");
    const DType own = computeType(dtypes.emplace_back(input.dtype()));
    FUSER_SUPPORTED(own == common || own == DType::Bool || common == DType::Bool,
                    "the inputs differ in dtype");
    if (own != DType::Bool) common = own;
  }
  const int axis = call.axis(1, inputs[0].rank());
  std::vector<Tensor*> fields;
  for (const ProgramValue& input : inputs) fields.push_back(call.widened(input, common).get());
  Tensor* state = hasNothingToScan(fields[0], axis)
                      ? nullptr
                      : scan(translateCombiner(call, dtypes), fields, axis);
  for (int i = 0; i < count(inputs); ++i)
    call.yield(state ? field(state, i) : fields[i], dtypes[i]);
}

}  // namespace

void addScanOps(OpTable& t) {
  const OpTraits pair{.resultCount = 2};
  t.add("cumsum", "self, dim, dtype=None", accumulate(Reducer::Sum));
  t.add("cumprod", "self, dim, dtype=None", accumulate(Reducer::Prod));
  t.add("cummax", "self, dim", pair, extreme(Reducer::Max, Reducer::ArgMax));
  t.add("cummin", "self, dim", pair, extreme(Reducer::Min, Reducer::ArgMin));
  t.add("logcumsumexp", "self, dim", logSumExp);
  t.add("fuser.associative_scan.default", "inputs, dim, combine",
        {.resultCount = OpDefinition::kList}, associativeScan);
}

}  // namespace fuser
