// Sorts and selections. Each element becomes one integer key, with its position in the low bits, so
// equal elements keep their order.
#include "program/op_call.h"

namespace fuser {
namespace {

struct Sorted {
  Term values;
  Term positions;
};

Term number(Term like, int64_t value) { return constant(like->fusion, value, like->dtype()); }

// The low bits of an int32 key that hold nothing, as the element has fewer than 32.
int spareBits(DType dtype) {
  return isFloating(dtype) ? info(DType::Float).digits - info(dtype).digits
                           : 32 - 8 * byteSize(dtype) - 1;
}

// The first `wanted` elements along the axis, and their positions if the call's second result is
// used.
Sorted sortFirst(OpCall& call, int axis, const Expr& wanted, bool descending) {
  const ProgramValue self = call.tensor(0);
  const DType dtype = self.dtype();
  const Term x = call.rounded(self, dtype);
  Shape shape = self.shape();
  if (!shape.empty()) shape[axis] = wanted;
  const Term zeros = full(call.fusion, shape, int64_t{0}, DType::Int64);
  if (isEmpty(zeros.get())) return {zeros, zeros};
  if (shape.empty() || x->extent(axis) == 1) return {x, zeros};

  const auto directed = [&](Term key) { return descending ? ~key : key; };
  Term key = toKey(x.get());
  if (!call.isUsed(1))
    return {fromKey(directed(smallest(directed(key).get(), axis, wanted)).get(), dtype), zeros};

  FUSER_SUPPORTED(key->type == DType::Int32, "a position does not fit beside ", toString(dtype));
  const Expr extent = x->extent(axis);
  FUSER_SUPPORTED(call.sizes.isLess(extent, int64_t{1} << 31), "the axis is too long");
  const int spare = spareBits(dtype);
  const bool isNarrow = spare > 1 && !call.sizes.isLess(int64_t{1} << (spare - 1), extent);
  const DType packed = isNarrow ? DType::Int32 : DType::Int64;
  const int lowBits = isNarrow ? spare : 32;
  // A narrow float's key already leaves those bits free, once they are cleared.
  const int shift = isNarrow && isFloating(dtype) ? 0 : lowBits;

  // -0 is sorted as 0, and the lowest bit remembers it.
  const Term isNegativeZero =
      isFloating(dtype) ? as(equals(key, -1), DType::Int32) : number(key, 0);
  Term high = as(directed(key + isNegativeZero), packed);
  const Term lowMask = number(high, (int64_t{1} << lowBits) - 1);
  high = shift == 0 ? high & ~lowMask : compute(Math::ShiftLeft, {high, shift});
  const Term position = as(indexAlong(call.fusion, x->shape(), axis), packed);
  const Term low = (position + position) | as(isNegativeZero, packed);

  const Term sorted = smallest((high | low).get(), axis, wanted);
  key = directed(as(compute(Math::ShiftRight, {sorted, shift}), DType::Int32));
  if (shift == 0) key = where(key < 0, key | lowMask, key & ~lowMask);
  key = key - as(sorted & 1, DType::Int32);
  return {fromKey(key.get(), dtype), compute(Math::ShiftRight, {sorted & lowMask, 1})};
}

void yieldSorted(OpCall& call, const Sorted& sorted, const std::vector<int>& order = {}) {
  call.yield(sorted.values, call.tensor(0).dtype(), order);
  call.yield(sorted.positions, DType::Int64, order);
}

Expr extentOf(const ProgramValue& self, int axis) {
  return self.rank() == 0 ? 1 : self.tensor->extent(axis);
}

void sort(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  const int axis = call.axis(call.find("dim"), self.rank());
  const bool keepsOrder =
      call.tracksLayouts() && isDense(call.sizes, self.strided(), call.requestedOrder(self));
  yieldSorted(call, sortFirst(call, axis, extentOf(self, axis), call.flag(call.find("descending"))),
              keepsOrder ? call.requestedOrder(self) : std::vector<int>());
}

// The results are sorted, whether that is asked for or not.
void topK(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  const int axis = call.axis(2, self.rank());
  const int64_t k = call.pinnedInteger(1);
  FUSER_SUPPORTED(self.dtype() != DType::Bool, "it does not take bool");
  FUSER_SUPPORTED(k >= 0 && !call.sizes.isLess(extentOf(self, axis), k), "k is out of range");
  yieldSorted(call, sortFirst(call, axis, k, call.flag(3)));
}

void kthValue(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  const int axis = call.axis(2, self.rank());
  const int64_t k = call.pinnedInteger(1);
  FUSER_SUPPORTED(self.dtype() != DType::Bool, "it does not take bool");
  FUSER_SUPPORTED(k >= 1 && !call.sizes.isLess(extentOf(self, axis), k), "k is out of range");
  const auto last = [&](Term sorted) -> Term {
    if (self.rank() == 0) return sorted;
    Tensor* one = slice(sorted.get(), axis, k - 1, 1);
    return call.flag(3) ? one : squeeze(one, {axis});
  };
  const Sorted sorted = sortFirst(call, axis, k, false);
  yieldSorted(call, {last(sorted.values), last(sorted.positions)});
}

}  // namespace

void addSortOps(OpTable& t) {
  const OpTraits pair{.resultCount = 2};
  t.add("sort", "self, dim=-1, descending=False", pair, sort);
  t.add("sort.stable", "self, stable, dim=-1, descending=False", pair, sort);
  t.add("topk", "self, k, dim=-1, largest=True, sorted=True", pair, topK);
  t.add("kthvalue", "self, k, dim=-1, keepdim=False", pair, kthValue);
}

}  // namespace fuser
