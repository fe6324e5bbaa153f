// The factories for sources, pointwise ops and reductions. Those for movement are in views.cpp.
#include "ir/ops.h"

#include <algorithm>
#include <bit>
#include <unordered_set>

#include "ir/bounds.h"
#include "ir/indices.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

std::string describe(const Tensor* tensor) {
  return str(tensor->name(), " (", toString(tensor->type), "[", join(tensor->shape()), "])");
}

Tensor* castAs(Tensor* tensor, DType dtype, bool optional) {
  FUSER_CHECK(tensor->type.tuple == Tuple::None, "cast: ", describe(tensor), " is a tuple");
  if (tensor->dtype() == dtype) return tensor;
  const auto isBetween = [&](DType from, DType to) {
    return tensor->dtype() == from && dtype == to;
  };
  if ((isBetween(DType::Int64, DType::Float) || isBetween(DType::Float, DType::Int64)) &&
      boundsOf(*tensor).isWithin(-0x1p30, 0x1p30)) {
    tensor = cast(tensor, DType::Int32);  // a GPU converts 64 bits at a fraction of the rate
  }
  return tensor->fusion.make(dtype, {.kind = OpKind::Cast, .optional = optional}, {tensor},
                             tensor->shape());
}

// `x // 16` and `x % 16` of integers as a shift and a mask, whose bounds are known. Otherwise null.
Tensor* byPowerOfTwo(Math function, const std::vector<Tensor*>& operands) {
  if (function != Math::FloorDiv && function != Math::Remainder) return nullptr;
  const Tensor& divisor = *operands[1];
  if (isFloating(divisor.dtype()) || divisor.rank() != 0) return nullptr;
  const Bounds bounds = boundsOf(divisor);
  if (bounds.low != bounds.high || !bounds.isWithin(2, 0x1p30)) return nullptr;
  const auto number = static_cast<uint32_t>(bounds.low);
  if (!std::has_single_bit(number)) return nullptr;
  const bool divides = function == Math::FloorDiv;
  const int64_t other = divides ? std::countr_zero(number) : int64_t{number} - 1;
  return math(divides ? Math::ShiftRight : Math::And,
              {operands[0], constant(divisor.fusion, other, divisor.dtype())});
}

// The row-major position of each element among those that it is reduced with.
Tensor* positionsAlong(const Tensor* tensor, const std::vector<int>& axes) {
  Shape shape(tensor->rank(), 1);
  for (const int axis : axes) shape[axis] = tensor->extent(axis);
  return iota(tensor->fusion, shape, [&](const Indices& indices) {
    return addressOf({.strides = denseStrides(shape)}, indices);
  });
}

// The signed integer of that many bytes, or for one byte the unsigned one.
DType integerOf(int bytes) {
  return std::ranges::find_if(allDTypes(),
                              [&](const DTypeInfo& row) {
                                return row.bytes == bytes && row.dtype != DType::Bool &&
                                       !isFloating(row.dtype);
                              })
      ->dtype;
}

// Between dtypes of one width.
Tensor* reinterpret(Tensor* tensor, DType dtype) {
  const DType source = tensor->dtype();
  if (source == dtype || !(isFloating(source) || isFloating(dtype))) return cast(tensor, dtype);
  return tensor->fusion.make(dtype, {.kind = OpKind::BitCast, .source = source}, {tensor},
                             tensor->shape());
}

// Each integer becomes several of `bytes` bytes, along the last axis.
Tensor* splitIntegers(Tensor* tensor, int bytes) {
  const int parts = byteSize(tensor->type) / bytes;
  Shape shape = tensor->shape();
  shape.back() = tensor->fusion.sizes.extent(shape.back() * parts);
  Tensor* distance =
      iota(tensor->fusion, {parts}, [&](const Indices& at) { return at[0] * (8 * bytes); });
  Tensor* shifted = math(Math::ShiftRight,
                         {unsqueeze(tensor, {tensor->rank()}), cast(distance, tensor->dtype())});
  return reshape(cast(shifted, integerOf(bytes)), shape);
}

// The reverse: neighbours along the last axis become one integer of `bytes` bytes.
Tensor* joinIntegers(Tensor* tensor, int bytes) {
  Fusion& fusion = tensor->fusion;
  const int last = tensor->rank() - 1;
  const int64_t bits = int64_t{8} * byteSize(tensor->type);
  const int parts = bytes / byteSize(tensor->type);
  FUSER_CHECK(fusion.sizes.isEqual(tensor->extent(last) % parts, 0), "bit_cast: the last axis of ",
              describe(tensor), " is no multiple of ", parts);
  Shape shape = tensor->shape();
  shape.back() = fusion.sizes.extent(shape.back() / parts);
  const DType wide = integerOf(bytes);
  if (isEmpty(tensor)) return full(fusion, shape, int64_t{0}, wide);
  Tensor* joined = nullptr;
  for (int i = 0; i < parts; ++i) {
    Tensor* part = cast(slice(tensor, last, i, shape.back(), parts), wide);
    part = math(Math::And, {part, constant(fusion, (int64_t{1} << bits) - 1, wide)});
    if (i > 0) part = math(Math::ShiftLeft, {part, constant(fusion, i * bits, wide)});
    joined = i > 0 ? math(Math::Or, {joined, part}) : part;
  }
  return joined;
}

}  // namespace

bool isEmpty(const Tensor* tensor) { return contains(tensor->shape(), Expr(0)); }

Tensor* constant(Fusion& fusion, Number value, DType dtype) {
  if (isNarrowFloat(dtype)) return cast(constant(fusion, value, DType::Float), dtype);
  return fusion.make(dtype, {.kind = OpKind::Constant, .value = value}, {}, {});
}

Tensor* full(Fusion& fusion, const Shape& shape, Number value, DType dtype) {
  return expand(constant(fusion, value, dtype), shape);
}

Tensor* argument(Fusion& fusion, int position, DType dtype) {
  return fusion.make(dtype, {.kind = OpKind::Argument, .position = position}, {}, {});
}

Tensor* iota(Fusion& fusion, const Shape& shape,
             const std::function<Expr(const std::vector<Expr>&)>& formula) {
  Tensor* tensor = fusion.make(DType::Int64, {.kind = OpKind::Iota}, {}, shape);
  tensor->op.symbols = indexSymbols(tensor->shape());
  if (!isEmpty(tensor)) tensor->op.expr = formula(tensor->op.symbols);
  return tensor;
}

Tensor* sizeValue(Fusion& fusion, const Expr& size) {
  if (size.isConstant()) return constant(fusion, size.constant(), DType::Int64);
  return iota(fusion, {}, [&](const Indices&) { return size; });
}

Tensor* math(Math function, std::vector<Tensor*> operands) {
  const MathInfo& about = info(function);
  FUSER_CHECK(count(operands) == about.arity, about.name, " takes ", about.arity, " operands, but ",
              operands.size(), " were given");
  Fusion& fusion = operands[0]->fusion;
  int rank = 0;
  for (const Tensor* operand : operands) {
    FUSER_CHECK(!isNarrowFloat(operand->dtype()) && operand->type.tuple == Tuple::None, about.name,
                ": cast ", describe(operand), " to float32 first");
    rank = std::max(rank, operand->rank());
  }
  if (Tensor* cheaper = byPowerOfTwo(function, operands)) return cheaper;
  Shape shape(rank, 1);
  for (const Tensor* operand : operands) {
    for (int i = 0; i < operand->rank(); ++i) {
      Expr& extent = shape[rank - operand->rank() + i];
      const Expr own = operand->extent(i);
      FUSER_CHECK(extent == 1 || own == 1 || fusion.sizes.isEqual(extent, own), about.name,
                  ": the shapes of ", join(operands, " and ", describe), " do not broadcast");
      if (extent == 1 || (own != 1 && own.isConstant())) extent = own;
    }
  }
  for (Tensor*& operand : operands) {
    if (operand->rank() == 0) continue;  // it has no axes to line up
    std::vector<int> leading;
    for (int i = operand->rank(); i < rank; ++i) leading.push_back(count(leading));
    operand = unsqueeze(operand, leading);
  }
  const DType dtype = about.predicate ? DType::Bool : operands.back()->dtype();
  return fusion.make(dtype, {.kind = OpKind::Math, .math = function}, std::move(operands), shape);
}

Tensor* cast(Tensor* tensor, DType dtype) { return castAs(tensor, dtype, false); }

Tensor* castOptionally(Tensor* tensor, DType dtype) {
  const bool has16Bits = isNarrowFloat(dtype) && !isFloat8(dtype);
  return castAs(tensor, dtype, has16Bits && tensor->dtype() == DType::Float);
}

void insistOnRounding(Tensor* tensor) {
  std::vector<Tensor*> pending = {tensor};
  std::unordered_set<const Tensor*> seen;
  while (!pending.empty()) {
    Tensor* next = pending.back();
    pending.pop_back();
    if (!seen.insert(next).second) continue;
    if (next->op.kind == OpKind::Cast && isNarrowFloat(next->dtype())) {
      next->op.optional = false;
    } else if (has(next->op.kind, kMoves) ||
               (next->op.kind == OpKind::Cast && isNarrowFloat(next->operands[0]->dtype()))) {
      appendAll(pending, next->operands);
    }
  }
}

Tensor* bitCast(Tensor* tensor, DType dtype) {
  if (tensor->type == dtype) return tensor;
  FUSER_CHECK(tensor->type.tuple == Tuple::None && dtype != DType::Bool,
              "bit_cast: ", describe(tensor), " cannot become ", toString(dtype));
  insistOnRounding(tensor);
  tensor->fusion.keepsNanBits = true;
  const int from = byteSize(tensor->type);
  const int to = byteSize(dtype);
  if (from == to)
    return reinterpret(tensor->dtype() == DType::Bool ? cast(tensor, DType::UInt8) : tensor, dtype);
  FUSER_CHECK(tensor->rank() > 0, "bit_cast: ", describe(tensor), " has no axis to resize");
  Tensor* integers = reinterpret(tensor, integerOf(from));
  return reinterpret(from > to ? splitIntegers(integers, to) : joinIntegers(integers, to), dtype);
}

Tensor* checkIndex(Tensor* index, const Expr& extent) {
  FUSER_CHECK(index->type == DType::Int64, "check_index: ", describe(index), " is not int64");
  if (boundsOf(*index).isWithin(0, static_cast<double>(extent.range().low) - 1)) return index;
  return index->fusion.make(DType::Int64, {.kind = OpKind::CheckIndex, .expr = extent}, {index},
                            index->shape());
}

Tensor* reduce(Reducer reducer, Tensor* tensor, const std::vector<int>& axes) {
  Fusion& fusion = tensor->fusion;
  FUSER_CHECK(!isNarrowFloat(tensor->dtype()), "reduce: cast ", describe(tensor),
              " to float32 first");
  Shape kept = tensor->shape();
  bool reducesAny = false;
  bool reducesNothing = false;  // over an axis of extent 0
  for (const int axis : axes) {
    FUSER_CHECK(axis >= 0 && axis < tensor->rank(), "reduce: ", describe(tensor), " has no axis ",
                axis);
    reducesAny |= kept[axis] != 1;
    reducesNothing |= kept[axis] == 0;
    kept[axis] = 1;
  }
  const Type type(tensor->dtype(), info(reducer).tuple);
  if (reducesNothing) {
    std::optional<int64_t> result = info(reducer).ofNone;
    if (!result && type == DType::Bool) result = reducer == Reducer::Min ? 1 : 0;  // all, and any
    FUSER_SUPPORTED(result, "this reduction has no identity");
    return full(fusion, kept, *result, type.dtype);
  }
  if (!reducesAny && type.tuple == Tuple::None) return tensor;

  std::vector<Tensor*> operands = {tensor};
  if (type.tuple == Tuple::Indexed) operands.push_back(positionsAlong(tensor, axes));
  Tensor* result =
      fusion.make(type, {.kind = OpKind::Reduce, .reducer = reducer}, operands, tensor->shape());
  for (const int axis : axes) {
    if (!result->logical[axis]->isBroadcast()) result->logical[axis]->kind = IdKind::Reduction;
  }
  return result;
}

Tensor* contract(Op op, Tensor* a, Tensor* b) {
  Tensor* pairs = math(Math::Mul, {a, b});
  const int axis = pairs->rank() - 1;
  if (isEmpty(pairs) || pairs->extent(axis) == 1) return reduce(Reducer::Sum, pairs, {axis});
  op.kind = OpKind::Reduce;
  Tensor* result = a->fusion.make(DType::Float, std::move(op), {a, b}, pairs->shape());
  result->logical[axis]->kind = IdKind::Reduction;
  return result;
}

Tensor* field(Tensor* tuple, int position) {
  const Tuple kind = tuple->type.tuple;
  FUSER_CHECK(kind != Tuple::None && position >= 0 && position < info(kind).fields,
              "field: ", describe(tuple), " has no field ", position);
  const DType dtype = kind == Tuple::Indexed && position == 1 ? DType::Int64 : tuple->dtype();
  return tuple->fusion.make(dtype, {.kind = OpKind::Field, .position = position}, {tuple},
                            tuple->shape());
}

}  // namespace fuser
