// Copies, in the same dtype or another.
#include "program/op_call.h"

namespace fuser {
namespace {

// The cast that the user asks for, which always rounds. Widening loses nothing, so it lets an
// operand keep the extra bits that it may have.
Term converted(const OpCall& call, const ProgramValue& self, DType dtype) {
  if (self.dtype() == dtype) return self.tensor;
  if (dtype == DType::Float || dtype == DType::Double) return call.widened(self, dtype);
  insistOnRounding(self.tensor);
  return as(call.widened(self, dtype), dtype);
}

void copyAs(OpCall& call, DType dtype) {
  const ProgramValue self = call.tensor(0);
  call.yield(converted(call, self, dtype), dtype, call.requestedOrder(self));
}

// `to` and its kin return the tensor itself when that will do.
void convertIfNeeded(OpCall& call, DType dtype) {
  const ProgramValue self = call.tensor(0);
  const std::string format = call.text(call.find("memory_format"));
  const int copy = call.find("copy");
  bool needed = self.dtype() != dtype || (call.has(copy) && call.flag(copy));
  if (!needed && !format.empty() && format != "preserve_format") {
    needed = call.suggestedOrder(self) != formatOrder(format, self.rank());
  }
  if (needed) return copyAs(call, dtype);
  call.yieldValue(self);
}

DType requestedDType(const OpCall& call) {
  return call.dtype(call.find("dtype")).value_or(call.tensor(0).dtype());
}

const char* refuseOtherLayouts(const std::vector<Operand>& operands) {
  const bool strided = operands[2].isNone() || operands[2] == Operand{"strided"};
  return strided && operands[4] != Operand{true} ? nullptr : "takes only plain strided tensors";
}

// What decompositions end with: it rounds only if the value has to be.
void convertElementType(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  const DType dtype = requestedDType(call);
  if (!isNarrowFloat(dtype) || self.dtype() != DType::Float) return copyAs(call, dtype);
  call.yield(self.tensor, dtype, call.requestedOrder(self));
}

void contiguous(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  const std::vector<int> order = call.requestedOrder(self);
  if (call.tracksLayouts() && isDense(call.sizes, self.strided(), order)) {
    return call.yieldValue(self);
  }
  call.yield(self.tensor, self.dtype(), order);
}

// The values of `src`, in the shape, dtype and order of `self`.
void copyInto(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  const Term source = converted(call, call.tensor(1), self.dtype());
  call.yield(expand(source.get(), self.shape()), self.dtype(), call.requestedOrder(self));
}

}  // namespace

void addCastOps(OpTable& t) {
  const OpTraits cast{.role = OpRole::Cast};
  const OpTraits maybeView{.role = OpRole::MaybeView};
  const std::string options =
      "self, dtype=None, layout=None, device=None, pin_memory=None, non_blocking=False, ";
  const std::string tail = "non_blocking=False, copy=False, memory_format=None";
  const auto copyAsRequested = [](OpCall& call) { copyAs(call, requestedDType(call)); };
  const auto toRequested = [](OpCall& call) { convertIfNeeded(call, requestedDType(call)); };
  const auto toOther = [](OpCall& call) { convertIfNeeded(call, call.tensor(1).dtype()); };

  t.add("_to_copy", options + "memory_format=None",
        {.role = OpRole::Cast, .refusal = refuseOtherLayouts}, copyAsRequested);
  t.add("prims.convert_element_type.default", "a, dtype", cast, convertElementType);
  t.add("to.dtype_layout", options + "copy=False, memory_format=None",
        {.role = OpRole::MaybeView, .refusal = refuseOtherLayouts}, toRequested);
  t.add("to.dtype", "self, dtype, " + tail, maybeView, toRequested);
  t.add("to.device", "self, device, dtype, " + tail, maybeView, toRequested);
  t.add("to.other", "self, other, " + tail, maybeView, toOther);
  t.add("type_as", "self, other", maybeView, toOther);
  t.add("clone", "self, memory_format=None", copyAsRequested);
  t.add("lift_fresh_copy", "self",
        [](OpCall& call) { call.yield(call.tensor(0).tensor, call.tensor(0).dtype()); });
  t.add("contiguous", "self, memory_format=\"contiguous_format\"", maybeView, contiguous);
  t.add("copy", "self, src, non_blocking=False", copyInto);
}

}  // namespace fuser
