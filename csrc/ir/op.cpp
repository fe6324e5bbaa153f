#include "ir/op.h"

#include "support/enum_table.h"
#include "support/text.h"

namespace fuser {
namespace {

constexpr int kAnyView = kMoves | kCopies | kView;

constexpr OpKindInfo kKinds[] = {
    {OpKind::Input, "input", kLeaf},
    {OpKind::Constant, "constant", kLeaf | kFlat},
    {OpKind::Argument, "argument", kLeaf | kFlat},
    {OpKind::Iota, "iota", kFlat},
    {OpKind::Math, "math", kFlat},
    {OpKind::Cast, "cast", kFlat},
    {OpKind::BitCast, "bit_cast", kFlat},
    {OpKind::Field, "field", kFlat},
    {OpKind::CheckIndex, "check", kFlat},
    {OpKind::Reduce, "reduce", kFlat},
    {OpKind::Scan, "scan", kFlat | kOrdered},
    {OpKind::Sort, "sort", kFlat | kOrdered},
    {OpKind::PairBytes, "pair_bytes", kFlat},
    {OpKind::Collect, "collect", kFlat},
    {OpKind::Copy, "copy", kAnyView | kRearranges | kFlat},
    {OpKind::Permute, "permute", kAnyView | kRearranges},
    {OpKind::Unsqueeze, "unsqueeze", kAnyView | kRearranges},
    {OpKind::Squeeze, "squeeze", kAnyView | kRearranges},
    {OpKind::Expand, "expand", kAnyView},
    {OpKind::Reshape, "reshape", kAnyView | kRearranges},
    {OpKind::Slice, "slice", kAnyView | kResizes},
    {OpKind::Pad, "pad", kMoves | kResizes},
    {OpKind::Cat, "cat", kMoves | kResizes},
    {OpKind::Gather, "gather", kMoves | kCopies},
    {OpKind::Scatter, "scatter", kMoves},
    {OpKind::Read, "read", kMoves | kCopies | kFlat},
    {OpKind::Write, "write", kMoves | kCopies | kWrites},
    {OpKind::Partials, "partials", kMoves | kCopies | kWrites},
};
static_assert(hasEveryRow<kKinds, &OpKindInfo::kind>());

constexpr ReducerInfo kReducers[] = {
    {Reducer::Sum, "sum", "Sum", Tuple::None, Math::Add, 0},
    {Reducer::Prod, "prod", "Prod", Tuple::None, Math::Mul, 1},
    {Reducer::Max, "amax", "Max", Tuple::None, Math::Maximum},
    {Reducer::Min, "amin", "Min", Tuple::None, Math::Minimum},
    {Reducer::Moments, "moments", "Welford", Tuple::Moments, {}, {}, /*takesVectors=*/true},
    {Reducer::MaxSum, "max_sum", "LogSumExp", Tuple::MaxSum, {}, {}, /*takesVectors=*/true},
    {Reducer::ArgMax, "argmax", "ArgMax", Tuple::Indexed},
    {Reducer::ArgMin, "argmin", "ArgMin", Tuple::Indexed},
};
static_assert(hasEveryRow<kReducers, &ReducerInfo::reducer>());

constexpr StoreModeInfo kStoreModes[] = {
    {StoreMode::Set, "store", "store"},
    {StoreMode::Add, "add_to", "storeAdd"},
    {StoreMode::Mul, "multiply", "storeMul"},
    {StoreMode::Max, "raise", "storeMax"},
};
static_assert(hasEveryRow<kStoreModes, &StoreModeInfo::mode>());

}  // namespace

const OpKindInfo& info(OpKind kind) { return kKinds[static_cast<size_t>(kind)]; }
const ReducerInfo& info(Reducer reducer) { return kReducers[static_cast<size_t>(reducer)]; }
std::span<const ReducerInfo> allReducers() { return kReducers; }

const StoreModeInfo& info(StoreMode mode) { return kStoreModes[static_cast<size_t>(mode)]; }

bool canStore(StoreMode mode, Type type) {
  if (mode == StoreMode::Set) return true;
  if (type.tuple != Tuple::None) return false;
  if (!isFloating(type.dtype)) return byteSize(type) >= 4;
  return mode != StoreMode::Max && byteSize(type) >= (mode == StoreMode::Add ? 2 : 4);
}

bool storesVectors(StoreMode mode, Type type) {
  return mode == StoreMode::Set ||
         (mode == StoreMode::Add && computeType(type.dtype) == DType::Float);
}

std::string toString(const Op& op) {
  const std::string_view kind = info(op.kind).name;
  switch (op.kind) {
    case OpKind::Math:
      return std::string(info(op.math).name);
    case OpKind::Reduce:
      if (op.contraction == Contraction::Matmul) return "matmul";
      if (op.contraction != Contraction::None)
        return op.contraction == Contraction::Product ? "product" : "softmax_mean";
      return std::string(info(op.reducer).name);
    case OpKind::Scan:
      return str(op.reverse ? "reverse_" : "", op.exclusive ? "exclusive_" : "", "scan<",
                 op.combiner ? "combiner" : info(op.reducer).name,
                 op.condition == 1 ? "" : str(" if ", op.condition), ">");
    case OpKind::Cast:
      return op.optional ? "optional_cast" : "cast";
    case OpKind::Constant:
    case OpKind::Sort:
    case OpKind::Pad:
      return str(kind, "<", toString(op.value), ">");
    case OpKind::Argument:
    case OpKind::Field:
    case OpKind::Cat:
      return str(kind, "<", op.position, ">");
    case OpKind::Iota:
    case OpKind::Collect:
    case OpKind::CheckIndex:
    case OpKind::Read:
    case OpKind::Write:
    case OpKind::Partials:
      return str(op.mode == StoreMode::Set ? kind : info(op.mode).name, "<", op.expr,
                 op.condition == 1 ? "" : str(" if ", op.condition), ">");
    case OpKind::Input:
    case OpKind::BitCast:
    case OpKind::PairBytes:
    case OpKind::Copy:
    case OpKind::Permute:
    case OpKind::Unsqueeze:
    case OpKind::Squeeze:
    case OpKind::Expand:
    case OpKind::Reshape:
    case OpKind::Slice:
    case OpKind::Gather:
    case OpKind::Scatter:
      break;
  }
  return std::string(kind);
}

}  // namespace fuser
