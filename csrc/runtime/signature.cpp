#include "runtime/signature.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>

#include "ir/ops.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

int alignmentOf(const void* data) {
  return 1 << std::countr_zero(reinterpret_cast<uintptr_t>(data) | kVectorBytes);
}

int64_t vectorMultiple(int64_t value) { return value % 8 == 0 ? 8 : value % 4 == 0 ? 4 : 1; }

// Calls `visit` with each tensor's position and the entry of its first size, and returns the entry
// of the first scalar's value.
template <class Visit>
int forEachTensor(const Call& call, Visit visit) {
  int entry = 1;
  for (int i = 0; i < count(call.tensors); ++i) {
    visit(i, entry + 1);
    entry += 1 + 2 * count(call.tensors[i].sizes);
  }
  return entry + 1;
}

}  // namespace

Number readElement(DType dtype, const void* data) {
  const DTypeInfo& about = info(dtype);
  uint64_t bits = 0;
  std::memcpy(&bits, data, about.bytes);
  const uint64_t sign = uint64_t{1} << (8 * about.bytes - 1);
  switch (about.kind) {
    case DTypeInfo::Kind::Bool:
      return bits != 0;
    case DTypeInfo::Kind::Unsigned:
      return static_cast<int64_t>(bits);
    case DTypeInfo::Kind::Signed:
      return static_cast<int64_t>((bits ^ sign) - sign);
    case DTypeInfo::Kind::Floating:
      break;
  }
  if (about.encoding == DTypeInfo::Encoding::PowersOfTwo)
    return bits == 2 * sign - 1 ? NAN : std::ldexp(1.0, static_cast<int>(bits + 1 - sign));
  const uint64_t one = uint64_t{1} << (about.digits - 1);  // the implicit leading digit
  const uint64_t fraction = bits % one;
  const auto exponent = static_cast<int>(bits % sign / one);
  const auto bias = static_cast<int>(sign / one / 2 - 1);
  double size = std::ldexp(static_cast<double>(exponent == 0 ? fraction : one + fraction),
                           std::max(exponent, 1) - bias - (about.digits - 1));
  if (size > about.largest) size = fraction == 0 ? INFINITY : NAN;
  return (bits & sign) != 0 ? -size : size;
}

uint64_t slotOf(const Number& number) {
  if (const auto* real = std::get_if<double>(&number)) return std::bit_cast<uint64_t>(*real);
  return std::visit([](auto value) { return static_cast<uint64_t>(value); }, number);
}

void writeSignature(const Call& call, Signature& signature) {
  signature.clear();
  signature.push_back(reinterpret_cast<intptr_t>(call.target));
  for (const TensorArgument& tensor : call.tensors) {
    const int64_t place = tensor.onHost ? 0 : alignmentOf(tensor.data);
    signature.push_back((count(tensor.sizes) * int64_t{32} + place) * 32 +
                        static_cast<int>(tensor.dtype));
    appendAll(signature, tensor.sizes);
    appendAll(signature, tensor.strides);
  }
  for (const Number& scalar : call.scalars) {
    const auto* whole = std::get_if<int64_t>(&scalar);
    signature.push_back(static_cast<int64_t>(scalar.index()));
    signature.push_back(whole != nullptr ? *whole : 0);
  }
}

std::vector<bool> declaredDynamic(const Program& program, const Call& call) {
  std::vector<bool> dynamic = {false};
  for (int i = 0; i < count(call.tensors); ++i) {
    const int rank = count(call.tensors[i].sizes);
    dynamic.push_back(false);
    for (int axis = 0; axis < rank; ++axis) dynamic.push_back(isDynamicSize(program, i, axis));
    dynamic.resize(dynamic.size() + rank);
  }
  for (int i = 0; i < count(call.scalars); ++i)
    appendAll(dynamic, std::array{false, isDynamicScalar(program, i)});
  return dynamic;
}

Number ArgumentSource::read(const Call& call) const {
  return isTensor ? readElement(call.tensors[position].dtype, call.tensors[position].data)
                  : call.scalars[position];
}

Binding::Binding(const Call& call, const Signature& signature, const std::vector<bool>& dynamic,
                 Fusion& fusion)
    : entries_(signature.begin(), signature.end()) {
  bindSizes(call, signature, dynamic, fusion.sizes);
  const auto addArgument = [&](ArgumentSource source, DType dtype) {
    arguments.push_back(source);
    return argument(fusion, fusion.sizes.addArgument(source.read(call)), dtype);
  };
  const int firstScalar = forEachTensor(call, [&](int position, int first) {
    const TensorArgument& tensor = call.tensors[position];
    if (tensor.onHost) return tensors.push_back(addArgument({true, position}, tensor.dtype));
    bindStrides(tensor, first, dynamic, fusion.sizes);
    const auto sizes = entries_.begin() + first;
    const auto strides = sizes + count(tensor.sizes);
    tensors.push_back(fusion.addInput({.role = Buffer::Role::Input,
                                       .position = position,
                                       .type = tensor.dtype,
                                       .sizes = {sizes, strides},
                                       .strides = {strides, strides + count(tensor.sizes)},
                                       .alignment = alignmentOf(tensor.data)}));
  });
  for (int i = 0; i < count(call.scalars); ++i) {
    if (std::holds_alternative<int64_t>(call.scalars[i])) {
      scalars.emplace_back(entries_[firstScalar + 2 * i]);
    } else {
      scalars.emplace_back(addArgument(
          {false, i}, std::holds_alternative<bool>(call.scalars[i]) ? DType::Bool : DType::Double));
    }
  }
}

Expr Binding::newSymbol(Sizes& sizes, int entry, int64_t value, int64_t multiple, int64_t least) {
  symbols_.push_back({entry, multiple});
  return sizes.addSymbol(value / multiple, ceilDiv(least, multiple)) * multiple;
}

void Binding::bindSizes(const Call& call, const Signature& signature,
                        const std::vector<bool>& dynamic, Sizes& sizes) {
  struct Uses {
    std::vector<int> entries;
    bool alongMemory = false;
  };
  std::map<int64_t, Uses> byValue;
  const auto use = [&](int entry, bool alongMemory) {
    // 0 and 1 change what ops mean, so they stay constants.
    if (!dynamic[entry] || signature[entry] < 2) return;
    byValue[signature[entry]].entries.push_back(entry);
    byValue[signature[entry]].alongMemory |= alongMemory;
  };
  const int firstScalar = forEachTensor(call, [&](int position, int first) {
    const TensorArgument& tensor = call.tensors[position];
    for (int axis = 0; axis < count(tensor.sizes); ++axis)
      use(first + axis, tensor.strides[axis] == 1);
  });
  for (int i = 0; i < count(call.scalars); ++i) use(firstScalar + 2 * i, false);

  std::map<int64_t, Expr> bound;
  for (const auto& [value, uses] : byValue) {
    // A matrix product hands back [batch * length, width], which is then viewed as the two.
    const int64_t whole = value;
    const auto factor = std::ranges::find_if(bound, [&](const auto& known) {
      return whole % known.first == 0 && whole / known.first != known.first &&
             bound.contains(whole / known.first);
    });
    bound[value] = factor != bound.end() && !uses.alongMemory
                       ? factor->second * bound[value / factor->first]
                       : newSymbol(sizes, uses.entries[0], value,
                                   uses.alongMemory ? vectorMultiple(value) : 1, 2);
    for (const int entry : uses.entries) entries_[entry] = bound[value];
  }
}

void Binding::bindStrides(const TensorArgument& tensor, int firstSize,
                          const std::vector<bool>& dynamic, Sizes& sizes) {
  const int rank = count(tensor.sizes);
  std::vector<int> order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {}, [&](int axis) {
    return std::pair(tensor.strides[axis], tensor.sizes[axis] != 1);
  });
  int64_t dense = 1;
  Expr denseExpr = 1;
  for (const int axis : order) {
    const int64_t stride = tensor.strides[axis];
    const int entry = firstSize + rank + axis;
    if (stride == 0) continue;
    if (stride == dense) {
      entries_[entry] = denseExpr;
    } else if (dynamic[entry] && stride > 1) {
      entries_[entry] = newSymbol(sizes, entry, stride, vectorMultiple(stride), 2);
    }
    dense = stride * tensor.sizes[axis];
    denseExpr = entries_[entry] * entries_[firstSize + axis];
  }
}

std::optional<std::vector<int64_t>> Binding::solve(const Signature& signature,
                                                   const Sizes& sizes) const {
  if (signature.size() != entries_.size()) return std::nullopt;
  std::vector<int64_t> values;
  for (const Symbol& symbol : symbols_) {
    values.push_back(signature[symbol.entry] / symbol.multiple);
    if (values.back() < sizes.symbols()[values.size() - 1].range().low) return std::nullopt;
  }
  for (int i = 0; i < count(entries_); ++i) {
    if (evaluate(entries_[i], sizes, values) != signature[i]) return std::nullopt;
  }
  return values;
}

int64_t evaluate(const Expr& expr, const Sizes& sizes, const std::vector<int64_t>& values) {
  if (expr.isConstant()) return expr.constant();
  return evaluate(expr,
                  [&](const Expr& symbol) { return values.at(indexOf(sizes.symbols(), symbol)); });
}

}  // namespace fuser
