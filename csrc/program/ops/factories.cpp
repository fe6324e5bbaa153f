// Ops that make a tensor from numbers. Those that leave it uninitialized give zeros.
#include <algorithm>
#include <array>
#include <cmath>

#include "program/op_call.h"

namespace fuser {
namespace {

constexpr const char* kOptions = "dtype=None, layout=None, device=None, pin_memory=None";

DType dtypeOf(const OpCall& call, DType otherwise) {
  const std::string layout = call.text(call.find("layout"));
  const int pinned = call.find("pin_memory");
  FUSER_SUPPORTED(
      (layout.empty() || layout == "strided") && !(call.has(pinned) && call.flag(pinned)),
      "the tensor is not a plain strided one");
  return call.dtype(call.find("dtype")).value_or(otherwise);
}

// An operand, by name, or else a number.
struct Filler {
  const char* parameter = nullptr;
  int64_t number = 0;
};

void yieldFilled(OpCall& call, const Filler& filler, const Shape& shape, DType dtype,
                 const std::vector<int>& order = {}) {
  if (!filler.parameter)
    return call.yield(full(call.fusion, shape, filler.number, dtype), dtype, order);
  const int position = call.find(filler.parameter);
  FUSER_SUPPORTED(call.value(position).rank() == 0, "the value is not a 0-dim tensor");
  call.checkFits(position, dtype);
  call.yield(expand(call.rounded(call.value(position), dtype).get(), shape), dtype, order);
}

OpDefinition::Translation ofSize(Filler filler) {
  return [=](OpCall& call) {
    const Shape shape = call.shape(0);
    const DType natural =
        filler.parameter ? promote({call.value(1)}, call.defaultDType()) : call.defaultDType();
    const std::string format = call.text(call.find("memory_format"));
    yieldFilled(call, filler, shape, dtypeOf(call, natural),
                format.empty() ? std::vector<int>() : formatOrder(format, count(shape)));
  };
}

OpDefinition::Translation like(Filler filler) {
  return [=](OpCall& call) {
    const ProgramValue self = call.tensor(0);
    yieldFilled(call, filler, self.shape(), dtypeOf(call, self.dtype()), call.requestedOrder(self));
  };
}

OpDefinition::Translation newOfSize(Filler filler) {
  return [=](OpCall& call) {
    yieldFilled(call, filler, call.shape(1), dtypeOf(call, call.tensor(0).dtype()));
  };
}

void yieldStrided(OpCall& call, DType dtype) {
  const Strided layout{call.shape(call.find("size")), call.integers(call.find("stride"))};
  FUSER_SUPPORTED(layout.shape.size() == layout.strides.size(), "each axis needs one stride");
  for (const Expr& stride : layout.strides) {
    FUSER_SUPPORTED(!call.sizes.isLess(stride, 0), "a stride is negative");
  }
  call.yieldView(full(call.fusion, layout.shape, int64_t{0}, dtypeOf(call, dtype)), layout.strides);
}

void emptyPermuted(OpCall& call) {
  const Shape shape = call.shape(0);
  const std::vector<int> order = call.axes(1, count(shape));
  FUSER_SUPPORTED(order.size() == shape.size(), "physical_layout does not list every axis");
  yieldFilled(call, {}, shape, dtypeOf(call, call.defaultDType()), order);
}

void yieldIntegers(OpCall& call, const Expr& length, const Expr& start, int64_t step) {
  const DType dtype = dtypeOf(call, DType::Int64);
  FUSER_SUPPORTED(dtype != DType::Bool, "it does not make bool");
  // Indices may be computed in 32 bits, so a large start or step is applied to values.
  Term values = indexAlong(call.fusion, {length}, 0);
  if (step != 1) values = values * sizeValue(call.fusion, step);
  if (start != 0) values = values + sizeValue(call.fusion, start);
  call.yield(as(as(values, computeType(dtype)), dtype), dtype);
}

void integerRange(OpCall& call, const Expr& start, const Expr& end, int64_t step) {
  const Expr span = step > 0 ? end - start : start - end;
  FUSER_SUPPORTED(step != 0 && step != INT64_MIN && !call.sizes.isLess(span, 0),
                  "the step does not lead to the end");
  yieldIntegers(call, call.sizes.extent(ceilDiv(span, Expr(std::abs(step)))), start, step);
}

void range(OpCall& call) {
  const int positions[] = {call.find("start"), call.find("end"), call.find("step")};
  const auto [start, end, step] = positions;
  if (std::ranges::all_of(positions,
                          [&](int i) { return !call.has(i) || call.value(i).integer; })) {
    return integerRange(call, call.has(start) ? call.integer(start) : 0, call.integer(end),
                        call.has(step) ? call.pinnedInteger(step) : 1);
  }
  // These floats decide the size, so they cannot stay arguments.
  const double first = call.has(start) ? toDouble(call.pinned(start)) : 0;
  const double stride = call.has(step) ? toDouble(call.pinned(step)) : 1;
  const double steps = (toDouble(call.pinned(end)) - first) / stride;
  const DType dtype = dtypeOf(call, call.defaultDType());
  const std::array bounds = {first, toDouble(call.pinned(end)), stride};
  const auto isWhole = [](double x) { return std::abs(x) < 0x1p53 && x == std::trunc(x); };
  if (!isFloating(dtype) && std::ranges::all_of(bounds, isWhole)) {
    return integerRange(call, std::llround(first), std::llround(bounds[1]), std::llround(stride));
  }
  FUSER_SUPPORTED(steps >= 0 && steps < 0x1p62, "the step does not lead to the end");
  const auto length = static_cast<int64_t>(std::ceil(steps));
  if (!isFloating(dtype)) {
    // Eager counts with the fractions, and then drops them. Of int64, its versions differ.
    FUSER_SUPPORTED(dtype != DType::Int64 && std::abs(first) < 0x1p53 && std::abs(stride) < 0x1p53,
                    "the range is one of int64 with fractional bounds");
    return yieldIntegers(call, length, static_cast<int64_t>(first), static_cast<int64_t>(stride));
  }
  const Term index = indexAlong(call.fusion, {length}, 0);
  call.yield(as(mulAdd(as(index, computeType(dtype)), stride, first), dtype), dtype);
}

}  // namespace

void addFactoryOps(OpTable& t) {
  const OpTraits factory{.role = OpRole::Factory};
  const std::string formatted = str(kOptions, ", memory_format=None");
  for (const auto& [name, filler] :
       {std::pair("zeros", Filler{}), std::pair("ones", Filler{.number = 1}),
        std::pair("full", Filler{"fill_value"}), std::pair("empty", Filler{})}) {
    const char* value = filler.parameter ? "fill_value, " : "";
    if (name != std::string_view("empty")) {
      t.add(name, str("size, ", value, kOptions), factory, ofSize(filler));
    }
    t.add(str(name, "_like"), str("self, ", value, formatted), like(filler));
    t.add(str("new_", name), str("self, size, ", value, kOptions), newOfSize(filler));
  }
  t.add("empty.memory_format", "size, " + formatted, factory, ofSize({}));
  t.add("empty_permuted", str("size, physical_layout, ", kOptions), factory, emptyPermuted);
  t.add("empty_strided", str("size, stride, ", kOptions), factory,
        [](OpCall& call) { yieldStrided(call, call.defaultDType()); });
  t.add("new_empty_strided", str("self, size, stride, ", kOptions),
        [](OpCall& call) { yieldStrided(call, call.tensor(0).dtype()); });
  t.add("scalar_tensor", str("s, ", kOptions), factory,
        [](OpCall& call) { yieldFilled(call, {"s"}, {}, dtypeOf(call, call.defaultDType())); });
  t.add("fill.Scalar fill.Tensor", "self, value", like({"value"}));
  t.add("zero", "self", like({}));
  const OpTraits counting{.role = OpRole::Factory, .takesFloat8 = false};
  t.add("arange", str("end, ", kOptions), counting, range);
  t.add("arange.start", str("start, end, ", kOptions), counting, range);
  t.add("arange.start_step", str("start, end, step=1, ", kOptions), counting, range);
}

}  // namespace fuser
