#include "ir/bounds.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "support/containers.h"

namespace fuser {
namespace {

constexpr Bounds kUnknown = {-INFINITY, INFINITY};
constexpr double kLargest = 0x1p52;    // a double holds each integer up to here
constexpr double kRounding = 0x1p-21;  // of a float32 op, whether or not it joins a multiply-add
constexpr int kDeepest = 32;

Bounds spanning(std::initializer_list<double> values) {
  const auto isNan = [](double value) { return std::isnan(value); };
  return std::ranges::any_of(values, isNan) ? kUnknown : Bounds{std::min(values), std::max(values)};
}

Bounds either(Bounds a, Bounds b) { return {std::min(a.low, b.low), std::max(a.high, b.high)}; }

bool isKnown(Bounds bounds) { return bounds.isWithin(-kLargest, kLargest); }

class Finder {
 public:
  Bounds of(const Tensor& tensor, int depth = 0) {
    if (depth > kDeepest || tensor.type.tuple != Tuple::None) return kUnknown;
    if (const auto found = known_.find(&tensor); found != known_.end()) return found->second;
    Bounds bounds = derive(tensor, depth + 1);
    const DTypeInfo& row = info(tensor.dtype());
    if (isFloating(row.dtype)) {
      if (!isKnown(bounds) || isNarrowFloat(row.dtype)) bounds = kUnknown;
    } else {  // anything else may have wrapped around
      const double least = row.kind == DTypeInfo::Kind::Signed ? -row.largest - 1 : 0;
      if (!bounds.isWithin(least, row.largest)) bounds = {least, row.largest};
    }
    return known_[&tensor] = bounds;
  }

 private:
  Bounds derive(const Tensor& tensor, int depth) {
    const Op& op = tensor.op;
    if (op.kind == OpKind::Constant) {
      const double value =
          isFloating(tensor.dtype()) ? toDouble(op.value) : std::trunc(toDouble(op.value));
      return rounded(spanning({value}), tensor,
                     value == std::trunc(value) && std::abs(value) < 0x1p24);
    }
    if (op.kind == OpKind::Iota)
      return {static_cast<double>(op.expr.range().low), static_cast<double>(op.expr.range().high)};
    if (op.kind == OpKind::CheckIndex) return {0, static_cast<double>(op.expr.range().high) - 1};
    if (has(op.kind, kCopies) && op.kind != OpKind::Write) return of(*tensor.operands[0], depth);
    if (op.kind == OpKind::Cat) {
      Bounds all = of(*tensor.operands[0], depth);
      for (const Tensor* part : tensor.operands) all = either(all, of(*part, depth));
      return all;
    }
    if (op.kind == OpKind::Cast && tensor.dtype() != DType::Bool) {
      const Bounds from = of(*tensor.operands[0], depth);
      if (!isKnown(from)) return kUnknown;
      if (isFloating(tensor.dtype())) return rounded(from, tensor, false);
      return {std::trunc(from.low), std::trunc(from.high)};
    }
    return op.kind == OpKind::Math ? ofMath(tensor, depth) : kUnknown;
  }

  Bounds ofMath(const Tensor& tensor, int depth) {
    const Math function = tensor.op.math;
    if (count(tensor.operands) < 2) return kUnknown;
    const Bounds a = of(**(tensor.operands.end() - 2), depth);
    const Bounds b = of(*tensor.operands.back(), depth);
    if (function == Math::Where) return either(a, b);
    // A float that is not known may be NaN, which wins.
    if (isFloating(tensor.dtype()) && !(isKnown(a) && isKnown(b))) return kUnknown;
    if (function == Math::Maximum) return {std::max(a.low, b.low), std::max(a.high, b.high)};
    if (function == Math::Minimum) return {std::min(a.low, b.low), std::min(a.high, b.high)};
    if (function == Math::Remainder && !isFloating(tensor.dtype()) && b.low > 0 && isKnown(b))
      return {0, b.high - 1};
    if (function == Math::And && (a.low >= 0 || b.low >= 0))
      return {0, std::min(a.low >= 0 ? a.high : INFINITY, b.low >= 0 ? b.high : INFINITY)};
    if (function == Math::ShiftRight && a.low >= 0 && isKnown(a))
      return {0, std::floor(a.high * std::exp2(-std::max(b.low, 0.0)))};
    if (!isKnown(a) || !isKnown(b)) return kUnknown;
    Bounds result = kUnknown;
    if (function == Math::Add) result = {a.low + b.low, a.high + b.high};
    if (function == Math::Sub) result = {a.low - b.high, a.high - b.low};
    if (function == Math::Mul)
      result = spanning({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
    return isKnown(result) ? rounded(result, tensor, false) : kUnknown;
  }

  static Bounds rounded(Bounds bounds, const Tensor& tensor, bool isExact) {
    if (isExact || !isFloating(tensor.dtype())) return bounds;
    return {bounds.low - std::abs(bounds.low) * kRounding,
            bounds.high + std::abs(bounds.high) * kRounding};
  }

  std::unordered_map<const Tensor*, Bounds> known_;
};

}  // namespace

Bounds boundsOf(const Tensor& tensor) { return Finder().of(tensor); }

}  // namespace fuser
