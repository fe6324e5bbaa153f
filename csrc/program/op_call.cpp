#include "program/op_call.h"

#include <algorithm>
#include <cmath>

namespace fuser {
namespace {

int category(DType dtype) { return isFloating(dtype) ? 2 : dtype != DType::Bool; }

// Within a category, the smallest dtype that has all values of both: int16 for uint8 and int8.
DType promoteTypes(DType a, DType b) {
  FUSER_SUPPORTED(a == b || !(isFloat8(a) || isFloat8(b)), toString(a), " and ", toString(b),
                  " have no common dtype");
  if (a == b || category(a) != category(b)) return category(a) > category(b) ? a : b;
  const DTypeInfo* smallest = nullptr;
  for (const DTypeInfo& row : allDTypes()) {
    const auto covers = [&](const DTypeInfo& other) {
      return row.digits >= other.digits && row.largest >= other.largest &&
             (row.kind == other.kind || row.kind == DTypeInfo::Kind::Signed);
    };
    const bool isSmaller = smallest == nullptr || row.bytes < smallest->bytes;
    if (isSmaller && category(row.dtype) == category(a) && covers(info(a)) && covers(info(b)))
      smallest = &row;
  }
  FUSER_SUPPORTED(smallest, toString(a), " and ", toString(b), " have no common dtype");
  return smallest->dtype;
}

}  // namespace

DType promote(const std::vector<ProgramValue>& operands, DType defaultDType) {
  std::optional<DType> tiers[3];
  for (const ProgramValue& operand : operands) {
    const DType dtype =
        operand.isNumber && isFloating(operand.dtype()) ? defaultDType : operand.dtype();
    std::optional<DType>& tier = tiers[operand.isNumber ? 2 : operand.rank() == 0];
    tier = promoteTypes(tier.value_or(dtype), dtype);
  }
  std::optional<DType> result;
  for (const std::optional<DType>& tier : tiers) {
    if (tier && (!result || category(*tier) > category(*result)))
      result = promoteTypes(result.value_or(*tier), *tier);
  }
  return result.value_or(defaultDType);
}

OpCall::OpCall(const Program& program, const Program::Statement& statement, Fusion& owner,
               const std::vector<ProgramValue>& values, bool tracksLayouts)
    : fusion(owner),
      sizes(owner.sizes),
      program_(program),
      statement_(statement),
      values_(values),
      tracksLayouts_(tracksLayouts) {}

int OpCall::find(std::string_view name) const {
  const std::vector<Parameter>& parameters = statement_.op->parameters;
  const auto found = std::ranges::find(parameters, name, &Parameter::name);
  return found == parameters.end() ? -1 : static_cast<int>(found - parameters.begin());
}

ProgramValue OpCall::valueOf(const Operand& operand) const {
  if (const auto* value = operand.as<Operand::Value>()) {
    const ProgramValue& found = values_[value->number];
    FUSER_SUPPORTED(found.tensor || found.integer, toString(operand), " is None");
    return found;
  }
  if (const auto* whole = operand.as<int64_t>()) return {.integer = *whole, .isNumber = true};
  if (const auto* real = operand.as<double>()) {
    return {.tensor = constant(fusion, *real, DType::Double), .isNumber = true};
  }
  const auto* flag = operand.as<bool>();
  FUSER_SUPPORTED(flag, toString(operand), " is neither a tensor nor a number");
  return {.tensor = constant(fusion, *flag, DType::Bool), .isNumber = true};
}

ProgramValue OpCall::tensor(int position) const {
  ProgramValue found = value(position);
  FUSER_SUPPORTED(!found.isNumber, nameOf(position), " is not a tensor");
  return found;
}

std::vector<ProgramValue> OpCall::tensors(int position) const {
  const auto* list = operand(position).as<Operand::List>();
  FUSER_SUPPORTED(list && !list->empty(), nameOf(position), " is not a list of tensors");
  std::vector<ProgramValue> found;
  for (const Operand& item : *list) {
    found.push_back(item.isNone() ? ProgramValue() : valueOf(item));
    FUSER_SUPPORTED(!found.back().isNumber, nameOf(position), " is not a list of tensors");
  }
  return found;
}

Expr OpCall::integerOf(const Operand& operand) const {
  const std::optional<Expr> found = valueOf(operand).integer;
  FUSER_SUPPORTED(found, toString(operand), " is not an integer");
  return *found;
}

Shape OpCall::integers(int position) const {
  const auto* list = operand(position).as<Operand::List>();
  if (!list) return {integer(position)};
  Shape found;
  for (const Operand& item : *list) found.push_back(integerOf(item));
  return found;
}

Shape OpCall::shape(int position) const {
  Shape found = integers(position);
  FUSER_SUPPORTED(count(found) <= kMaxRank, "a tensor has at most ", kMaxRank, " axes");
  for (Expr& extent : found) {
    extent = sizes.extent(extent);
    FUSER_SUPPORTED(!sizes.isLess(extent, 0), nameOf(position), " holds a negative size");
  }
  return found;
}

Number OpCall::pinned(int position) const {
  const ProgramValue found = value(position);
  FUSER_SUPPORTED(found.isNumber, nameOf(position), " is not a number");
  if (found.integer) return sizes.pin(*found.integer);
  if (found.tensor->op.kind == OpKind::Constant) return found.tensor->op.value;
  FUSER_SUPPORTED(found.tensor->op.kind == OpKind::Argument, nameOf(position),
                  " is computed in the program, and is needed before it runs");
  return sizes.pinArgument(found.tensor->op.position);
}

std::optional<double> OpCall::literal(int position) const {
  if (const auto* whole = operand(position).as<int64_t>()) return static_cast<double>(*whole);
  if (const auto* real = operand(position).as<double>()) return *real;
  return std::nullopt;
}

std::vector<bool> OpCall::flags(int position) const {
  const auto* list = operand(position).as<Operand::List>();
  FUSER_SUPPORTED(list && count(*list) == resultCount(), nameOf(position),
                  " needs a flag for each result");
  std::vector<bool> found;
  for (const Operand& item : *list) {
    FUSER_SUPPORTED(item.as<bool>(), nameOf(position), " holds ", toString(item));
    found.push_back(*item.as<bool>());
  }
  return found;
}

std::optional<DType> OpCall::dtype(int position) const {
  if (!has(position)) return std::nullopt;
  if (operand(position).as<Operand::Value>()) return tensor(position).dtype();
  const auto* found = operand(position).as<DType>();
  FUSER_SUPPORTED(found, nameOf(position), " is not a dtype");
  return *found;
}

std::string OpCall::text(int position) const {
  if (!has(position)) return "";
  const auto* found = operand(position).as<std::string>();
  FUSER_SUPPORTED(found, nameOf(position), " is not a string");
  return *found;
}

int OpCall::wrapAxis(int64_t axis, int rank) {
  const int bound = std::max(rank, 1);
  FUSER_SUPPORTED(axis >= -bound && axis < bound, "a tensor of ", rank, " axes has no axis ", axis);
  return static_cast<int>(axis < 0 ? axis + bound : axis);
}

std::vector<int> OpCall::axes(int position, int rank) const {
  std::vector<int> found;
  for (const Expr& item : integers(position)) {
    const int axis = wrapAxis(sizes.pin(item), rank);
    FUSER_SUPPORTED(!contains(found, axis), "axis ", axis, " is listed twice");
    found.push_back(axis);
  }
  return rank == 0 ? std::vector<int>() : found;
}

Term OpCall::widened(const ProgramValue& value, DType dtype) const {
  if (!value.isNumber && roundsEagerly()) return rounded(value, dtype);
  const DType wide = computeType(dtype);
  if (value.integer && value.integer->isConstant() && isFloating(dtype)) {
    return constant(fusion, value.integer->constant(), wide);
  }
  Tensor* tensor = value.integer ? sizeValue(fusion, *value.integer) : value.tensor;
  if (value.isNumber && tensor->op.kind == OpKind::Constant && isFloating(dtype)) {
    return constant(fusion, tensor->op.value, wide);
  }
  if (isNarrowFloat(tensor->dtype()) && !isFloating(dtype)) insistOnRounding(tensor);
  return cast(cast(tensor, computeType(tensor->dtype())), wide);
}

Term OpCall::rounded(const ProgramValue& value, DType dtype) const {
  Tensor* tensor = value.isNumber ? widened(value, dtype).get() : value.tensor;
  insistOnRounding(tensor);
  if (tensor->dtype() != dtype) {
    tensor = cast(cast(cast(tensor, computeType(tensor->dtype())), computeType(dtype)), dtype);
  }
  return cast(tensor, computeType(dtype));
}

Term OpCall::floating(int position) const {
  const ProgramValue found = tensor(position);
  FUSER_SUPPORTED(isFloating(found.dtype()), nameOf(position), " is ", toString(found.dtype()));
  return widened(found, found.dtype());
}

void OpCall::checkFits(int position, DType dtype) const {
  const std::optional<double> number = literal(position);
  if (!number || dtype == DType::Bool || dtype == DType::Double) return;
  const double largest = info(dtype).largest;
  double least = info(dtype).kind == DTypeInfo::Kind::Signed ? -largest - 1 : -largest;
  if (!hasZero(dtype)) least = 1 / largest;
  const bool isSpecial = std::isnan(*number) ||
                         (std::isinf(*number) && info(dtype).encoding == DTypeInfo::Encoding::Ieee);
  FUSER_SUPPORTED((*number >= least && *number <= largest) || (isFloating(dtype) && isSpecial),
                  *number, " overflows ", toString(dtype));
}

void OpCall::yield(Term result, DType dtype, const std::vector<int>& order) {
  Tensor* tensor = castOptionally(result.get(), dtype);
  yieldView(tensor, denseStrides(tensor->shape(), order));
}

void OpCall::yieldView(Tensor* view, Shape strides) {
  FUSER_SUPPORTED(view->rank() <= kMaxRank, "a tensor has at most ", kMaxRank, " axes");
  FUSER_ASSERT(count(strides) == view->rank(), statement_.op->name, " gave ", strides.size(),
               " strides for ", view->rank(), " axes");
  results_.push_back({.tensor = view, .strides = std::move(strides)});
}

void OpCall::update(int position, Term value) {
  Tensor* destination = tensor(position).tensor;
  updates_.emplace_back(cast(reshape(value.get(), destination->shape()), destination->dtype()),
                        destination);
}

std::vector<int> OpCall::pointwiseOrder(const Shape& shape,
                                        const std::vector<ProgramValue>& from) const {
  if (!tracksLayouts_) return {};
  std::vector<Strided> operands;
  operands.reserve(from.size());
  for (const ProgramValue& value : from) operands.push_back(value.strided());
  // Contiguous operands give a contiguous result, whatever strides their axes of size 1 have.
  std::vector<int> rowMajor = axisRange(0, count(shape));
  const auto isContiguous = [&](const Strided& operand) {
    return operand.shape == shape && isDense(sizes, operand, rowMajor);
  };
  if (contains(shape, Expr(1)) && std::ranges::all_of(operands, isContiguous)) return rowMajor;
  return fuser::pointwiseOrder(sizes, shape, operands);
}

std::vector<int> OpCall::suggestedOrder(const ProgramValue& like) const {
  return tracksLayouts_ ? fuser::suggestedOrder(sizes, like.strided()) : std::vector<int>();
}

std::vector<int> OpCall::requestedOrder(const ProgramValue& like) const {
  const std::string format = text(find("memory_format"));
  if (!format.empty() && format != "preserve_format") return formatOrder(format, like.rank());
  if (!tracksLayouts_) return {};
  return fuser::pointwiseOrder(sizes, like.shape(), {like.strided()});
}

}  // namespace fuser
