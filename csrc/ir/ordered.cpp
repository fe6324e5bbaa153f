// The factories of ops.h for scans and sorts.
#include "ir/combiner.h"
#include "ir/indices.h"
#include "ir/ops.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

Tensor* along(int axis, Type type, Op op, std::vector<Tensor*> operands) {
  const Tensor& first = *operands[0];
  FUSER_CHECK(axis >= 0 && axis < first.rank() && first.extent(axis) != 1 && !isEmpty(&first),
              info(op.kind).name, ": ", first.name(), " has no elements to order along axis ",
              axis);
  FUSER_CHECK(!isNarrowFloat(first.dtype()), info(op.kind).name, ": cast ", first.name(),
              " to float32 first");
  op.position = axis;
  return first.fusion.make(type, std::move(op), std::move(operands), first.shape());
}

// The greatest integer of the key's dtype.
int64_t greatestKey(const Tensor* key) { return key->type == DType::Int32 ? INT32_MAX : INT64_MAX; }

// A float's bits grow with its magnitude. This turns those of negative floats around, and undoes
// itself.
Tensor* flipNegatives(Tensor* bits) {
  const auto number = [&](int64_t value) { return constant(bits->fusion, value, bits->dtype()); };
  Tensor* sign = math(Math::ShiftRight, {bits, number(info(bits->dtype()).digits)});
  return math(Math::Xor, {bits, math(Math::And, {sign, number(greatestKey(bits))})});
}

// Unlike bitCast, it leaves the NaNs of 16-bit floats free to change.
Tensor* bitsAs(Tensor* tensor, DType dtype) {
  return tensor->fusion.make(dtype, {.kind = OpKind::BitCast, .source = tensor->dtype()}, {tensor},
                             tensor->shape());
}

}  // namespace

Tensor* scan(Reducer reducer, Tensor* tensor, int axis) {
  const Type type(tensor->dtype(), info(reducer).tuple);
  std::vector<Tensor*> operands = {tensor};
  if (type.tuple == Tuple::Indexed) {
    operands.push_back(
        iota(tensor->fusion, tensor->shape(), [&](const Indices& at) { return -at.at(axis); }));
  }
  return along(axis, type, {.kind = OpKind::Scan, .reducer = reducer}, operands);
}

Tensor* scan(std::shared_ptr<const Combiner> combiner, const std::vector<Tensor*>& fields,
             int axis) {
  constexpr Tuple kTuples[Combiner::kMostFields] = {Tuple::Single, Tuple::Pair, Tuple::Triple,
                                                    Tuple::Quadruple};
  FUSER_CHECK(count(fields) == combiner->fields() && count(fields) <= Combiner::kMostFields,
              "scan: the function must take and give from 1 to ", Combiner::kMostFields, " fields");
  return along(axis, {fields[0]->dtype(), kTuples[fields.size() - 1]},
               {.kind = OpKind::Scan, .combiner = std::move(combiner)}, fields);
}

Tensor* smallest(Tensor* keys, int axis, const Expr& wanted) {
  Sizes& sizes = keys->fusion.sizes;
  FUSER_CHECK(keys->type == DType::Int32 || keys->type == DType::Int64, "sort: ", keys->name(),
              " is neither int32 nor int64");
  const Expr extent = keys->extent(axis);
  if (!sizes.isLess(kLongestSort, extent)) {
    const int64_t first = sizes.isEqual(wanted, extent) ? 0 : sizes.pin(wanted);
    return slice(along(axis, keys->type, {.kind = OpKind::Sort, .value = first}, {keys}), axis, 0,
                 wanted);
  }
  FUSER_SUPPORTED(!sizes.isLess(kMostSelected, wanted), "a block sorts at most ", kLongestSort,
                  " elements, or takes ", kMostSelected, " from more");
  // The least of each piece are the candidates.
  Shape shape = keys->shape();
  const Expr pieces = ceilDiv(extent, kLongestSort);
  shape[axis] = kLongestSort;
  shape.insert(shape.begin() + axis, pieces);
  Tensor* padded = pad(keys, axis, 0, pieces * kLongestSort - extent, greatestKey(keys));
  const int64_t each = sizes.pin(wanted);
  Tensor* candidates = smallest(reshape(padded, shape), axis + 1, each);
  shape = keys->shape();
  shape[axis] = pieces * each;
  return smallest(reshape(candidates, shape), axis, each);
}

Tensor* toKey(Tensor* tensor) {
  const bool isWide = byteSize(tensor->type) == 8;
  const DType integer = isWide ? DType::Int64 : DType::Int32;
  if (!isFloating(tensor->dtype())) return cast(tensor, integer);
  tensor = cast(tensor, computeType(tensor->dtype()));
  const int64_t ofNan = isWide ? 0x7ff8000000000000 : 0x7fc00000;
  return math(Math::Where,
              {math(Math::NotEqual, {tensor, tensor}), constant(tensor->fusion, ofNan, integer),
               flipNegatives(bitsAs(tensor, integer))});
}

Tensor* fromKey(Tensor* key, DType dtype) {
  return isFloating(dtype) ? bitsAs(flipNegatives(key), computeType(dtype)) : cast(key, dtype);
}

}  // namespace fuser
