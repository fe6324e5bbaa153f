// The rules of the flat IR, which docs/flat_ir.md lists.
#include "flat/flat_fusion.h"
#include "support/containers.h"
#include "support/error.h"
#include "support/options.h"

namespace fuser {
namespace {

Type inRegisters(Type type) { return {computeType(type.dtype), type.tuple}; }

class Verifier {
 public:
  Verifier(const FlatFusion& flat, std::string_view step) : flat_(flat), step_(step) {}

  void run() {
    require(count(flat_.axes) <= kMaxAxes, "there are too many axes");
    for (const Expr& axis : flat_.axes) {
      require(axis == 0 || (axis.limit() && std::ranges::count(flat_.axes, axis) == 1),
              "an axis is not an index symbol of its own");
    }
    require(!flat_.stores.empty(), "nothing is stored");
    subject_ = "v";
    for (number_ = 0; number_ < count(flat_.values); ++number_) checkValue(flat_.values[number_]);
    subject_ = "store ";
    for (number_ = 0; number_ < count(flat_.stores); ++number_) checkStore(flat_.stores[number_]);
  }

 private:
  void require(bool holds, const char* fault) const {
    FUSER_REQUIRE(InternalError, holds, "the flat IR is malformed after ", step_, ": ",
                  subject_.empty() ? "" : str(subject_, number_, " "), fault, "\n",
                  toString(flat_));
  }

  Type typeOf(int value) const { return inRegisters(flat_.values[value].type); }

  Type bufferType(int buffer) const {
    require(buffer >= 0 && buffer < count(flat_.source->buffers), "has no buffer");
    return flat_.source->buffers[buffer].type;
  }

  // The axes that it must have, given its operands and formulas. The last operands are `symbols`.
  AxisSet checkUses(const std::vector<int>& operands, int defined, const Indices& symbols,
                    const Indices& formulas) const {
    AxisSet axes = 0;
    for (const int operand : operands) {
      require(operand >= 0 && operand < defined, "uses a value that is not defined before it");
      axes |= flat_.values[operand].axes;
    }
    require(symbols.size() <= operands.size(), "has the wrong number of operands");
    for (size_t i = operands.size() - symbols.size(); i < operands.size(); ++i)
      require(typeOf(operands[i]) == DType::Int64, "has an index that is not int64");
    for (const Expr& formula : formulas) {
      if (formula.isConstant()) continue;
      visit(formula, [&](const Expr& part) {
        require(!part.limit() || contains(flat_.axes, part) || contains(symbols, part),
                "has a formula with an unknown index");
      });
      axes |= flat_.axesOf(formula);
    }
    return axes;
  }

  void checkValue(const FlatValue& value) const {
    const Op& op = value.op;
    require(has(op.kind, kFlat), "is of a kind that flattening removes");
    const AxisSet used = checkUses(value.operands, number_, op.symbols, {op.expr, op.condition});
    const AxisSet own = value.axes | value.reduced;
    require((own & ~flat_.allAxes()) == 0, "has an axis that the kernel lacks");
    require((used & ~own) == 0 || op.kind == OpKind::Collect,
            "varies along an axis that it does not list");
    require((value.axes & value.reduced) == 0, "keeps an axis that it reduces");
    require(value.reduced == 0 || op.kind == OpKind::Reduce, "reduces, but is no reduction");
    require(std::popcount(value.ordered & value.axes) == (has(op.kind, kOrdered) ? 1 : 0),
            "must be a scan or a sort along one of its axes, or have no such axis");
    require(value.buffer < 0 || op.kind == OpKind::Read, "has a buffer, but is no load");
    require(hasRightType(value), "has the wrong type");
  }

  bool hasRightType(const FlatValue& value) const {
    const Op& op = value.op;
    const Type type = inRegisters(value.type);
    // Requires that many operands beside the indices, and gives the first one's type.
    const auto first = [&](int operands) {
      require(count(value.operands) == operands + count(op.symbols),
              "has the wrong number of operands");
      return operands > 0 ? typeOf(value.operands[0]) : Type();
    };
    const auto isElement = [&](int operand) { return typeOf(operand).tuple == Tuple::None; };
    switch (op.kind) {
      case OpKind::Constant:
      case OpKind::Argument:
      case OpKind::Iota:
        first(0);
        return type.tuple == Tuple::None;
      case OpKind::Read:
        first(0);
        return value.type == bufferType(value.buffer);
      case OpKind::Math:
        first(info(op.math).arity);
        return std::ranges::all_of(value.operands, isElement) &&
               type == (info(op.math).predicate ? DType::Bool : typeOf(value.operands.back()));
      case OpKind::Cast:
        return first(1).tuple == Tuple::None && type.tuple == Tuple::None;
      case OpKind::BitCast:
        return first(1) == inRegisters(op.source) && byteSize(value.type) == byteSize(op.source);
      case OpKind::Field: {
        const Tuple tuple = first(1).tuple;
        return tuple != Tuple::None && op.position < info(tuple).fields &&
               type.tuple == Tuple::None;
      }
      case OpKind::CheckIndex:
      case OpKind::Copy:
        return first(1) == type;
      case OpKind::PairBytes:
        return byteSize(first(1)) == 1 && type == DType::Int32;
      case OpKind::Collect:
        return first(1) == Type(type.dtype, Tuple::Fragment);
      case OpKind::Reduce: {
        if (op.tile && !op.tile->steps.empty()) {
          const int fmas = static_cast<int>(std::ranges::count(op.tile->steps, Math::Fma));
          const int ofSums = op.tile->scalesSums ? 2 : 0;
          return first(2 + count(op.tile->steps) + fmas + ofSums) == DType::Int32 &&
                 type == Type(DType::Float, Tuple::Fragment);
        }
        if (op.contraction != Contraction::None && value.operands.size() == 2) {
          return first(2) == DType::Float && typeOf(value.operands[1]) == DType::Float &&
                 type == Type(DType::Float, op.tile ? Tuple::Fragment : Tuple::None);
        }
        // It takes elements, each with its position if it yields one, or else partial results.
        const bool merges = !value.operands.empty() && !isElement(value.operands[0]);
        const Type from = first(type.tuple == Tuple::Indexed && !merges ? 2 : 1);
        return type == Type(from.dtype, info(op.reducer).tuple) && (!merges || from == type);
      }
      case OpKind::Scan: {
        const int elements = count(value.operands) - (op.expr == 0 ? 0 : 1);
        if (elements < 1 || (op.expr != 0 && typeOf(value.operands.back()) != type)) return false;
        const Type from = typeOf(value.operands[0]);
        if (from.tuple != Tuple::None) return elements == 1 && from == type;
        const int fields = op.combiner ? info(type.tuple).fields - 1 : 1;
        return from.dtype == type.dtype && elements == (type.tuple == Tuple::Indexed ? 2 : fields);
      }
      case OpKind::Sort:
        return first(1) == type && (type == DType::Int32 || type == DType::Int64);
      case OpKind::Input:
      case OpKind::Permute:
      case OpKind::Unsqueeze:
      case OpKind::Squeeze:
      case OpKind::Expand:
      case OpKind::Reshape:
      case OpKind::Slice:
      case OpKind::Pad:
      case OpKind::Cat:
      case OpKind::Gather:
      case OpKind::Scatter:
      case OpKind::Write:
      case OpKind::Partials:
        break;
    }
    return false;
  }

  void checkStore(const FlatStore& store) const {
    require(store.symbols.size() == store.indices.size(), "has the wrong number of operands");
    const AxisSet used = checkUses(store.operands(), count(flat_.values), store.symbols,
                                   {store.address, store.mask});
    require((store.axes & ~flat_.allAxes()) == 0, "has an axis that the kernel lacks");
    require((used & ~store.axes) == 0, "varies along an axis that it does not list");
    const Type type = bufferType(store.buffer);
    require(typeOf(store.value) == inRegisters(type), "has the wrong type");
    require(
        store.splitFactor == 1 || (store.splitFactor > 1 && flat_.values[store.value].reduced != 0),
        "has partial results, but no reduction");
    require(canStore(store.mode, type), "updates a type that has no atomic");
    if (store.mode == StoreMode::Set && store.indices.empty()) {
      require((store.axes & ~flat_.axesOf(store.address) & ~flat_.axesOf(store.mask)) == 0,
              "sets one address from all along an axis");
    }
  }

  const FlatFusion& flat_;
  std::string_view step_;
  std::string_view subject_;  // with `number_`, what is being checked
  int number_ = 0;
};

}  // namespace

void verify(const FlatFusion& flat, std::string_view step) { Verifier(flat, step).run(); }

void verifyIfStrict(const FlatFusion& flat, std::string_view step) {
  if (strictEnabled()) verify(flat, step);
}

}  // namespace fuser
