#include "codegen/expressions.h"

#include <array>
#include <charconv>
#include <cmath>
#include <map>

#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

// Whether the value may become an integer minimum or maximum, or 16-bit arithmetic, which ptxas can
// get wrong. See `opaque` in device/intrinsics.cuh.
bool needsToBeOpaque(const Tensor& tensor) {
  if (isFloating(tensor.dtype()) || tensor.dtype() == DType::Bool) return false;
  if (tensor.op.kind == OpKind::Sort) return true;
  const bool isNarrow = byteSize(tensor.type) < 4;
  if (tensor.op.kind == OpKind::Cast) {
    const Tensor& source = *tensor.operands[0];
    return isNarrow && !isFloating(source.dtype()) && source.op.kind != OpKind::Constant;
  }
  if (tensor.op.kind != OpKind::Math) return false;
  if (isNarrow) return true;
  if (tensor.op.math != Math::Where)
    return contains(std::array{Math::Maximum, Math::Minimum, Math::Abs}, tensor.op.math);
  const Tensor& condition = *tensor.operands[0];
  const auto cutsBits = [](const Tensor* side) {
    return side->op.kind == OpKind::Math &&
           contains(std::array{Math::And, Math::ShiftRight, Math::Where}, side->op.math);
  };
  if (condition.op.kind == OpKind::Iota && cutsBits(tensor.operands[1]) &&
      cutsBits(tensor.operands[2]))
    return false;
  return condition.op.kind != OpKind::Math || !isFloating(condition.operands[0]->dtype());
}

template <class Float>
std::string floatLiteral(Float value, const std::string& type) {
  if (std::isnan(value)) return "nan<" + type + ">()";
  if (std::isinf(value)) return str(value < 0 ? "(-" : "(", "infinity<", type, ">())");
  std::array<char, 32> digits{};
  std::string text(digits.begin(), std::to_chars(digits.begin(), digits.end(), value).ptr);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  if (type == "float") text += "f";
  return std::signbit(value) ? "(" + text + ")" : text;
}

std::string math(const Tensor& tensor, const std::vector<std::string>& operands) {
  const Math function = tensor.op.math;
  if (function == Math::Where) return str(operands[0], " ? ", operands[1], " : ", operands[2]);
  static const std::map<Math, std::string> kInfix = {
      {Math::Add, " + "}, {Math::Sub, " - "}, {Math::Mul, " * "}, {Math::Div, " / "}};
  if (isFloating(tensor.dtype())) {
    if (function == Math::Neg) return "-" + operands[0];
    if (kInfix.contains(function)) return join(operands, kInfix.at(function));
  }
  return str(info(function).name, "(", join(operands), ")");
}

}  // namespace

std::string storedType(Type type) {
  const std::string_view element = info(type.dtype).deviceName;
  if (type.tuple == Tuple::None) return std::string(element);
  return str(info(type.tuple).deviceName, "<", element, ">");
}

std::string storedType(Type type, const Fusion& fusion) {
  const bool wraps = fusion.keepsNanBits && isNarrowFloat(type.dtype) && !isFloat8(type.dtype);
  return wraps ? str("WithNanBits<", storedType(type), ">") : storedType(type);
}

std::string valueType(Type type) { return storedType({computeType(type.dtype), type.tuple}); }

std::string literal(const Number& number, DType dtype) {
  if (dtype == DType::Bool) return toDouble(number) != 0 ? "true" : "false";
  if (dtype == DType::Double) return floatLiteral(toDouble(number), "double");
  if (isFloating(dtype)) {
    const std::string text = floatLiteral(
        std::visit([](auto value) { return static_cast<float>(value); }, number), "float");
    return isNarrowFloat(dtype) ? str("roundTo<", storedType(dtype), ">(", text, ")") : text;
  }
  const int64_t whole = std::visit([](auto value) { return static_cast<int64_t>(value); }, number);
  return str(storedType(dtype), "(", whole == INT64_MIN ? "1ull << 63" : std::to_string(whole),
             ")");
}

std::string variable(const Tensor& tensor) {
  const std::string op = toString(tensor.op);
  return str(op.substr(0, op.find('<')), "_", tensor.number);
}

std::string pointwise(const Tensor& tensor, const std::vector<std::string>& operands) {
  const std::string stored = storedType(tensor.type, tensor.fusion);
  if (tensor.op.kind == OpKind::Math) return math(tensor, operands);
  if (tensor.op.kind == OpKind::Field) {
    return tensor.operands[0]->type.tuple == Tuple::Fragment
               ? str(operands[0], ".sums[", tensor.op.position, "]")
               : str(operands[0], ".field", tensor.op.position);
  }
  if (tensor.op.kind == OpKind::BitCast) {
    return str("reinterpret<", stored, ", ", storedType(tensor.op.source, tensor.fusion), ">(",
               operands[0], ")");
  }
  FUSER_ASSERT(tensor.op.kind == OpKind::Cast, tensor.name(), " is not pointwise");
  std::string converted = operands[0];
  if (valueType(tensor.type) != valueType(tensor.operands[0]->type))
    converted = str("convert<", valueType(tensor.type), ">(", converted, ")");
  return isNarrowFloat(tensor.dtype()) ? str("roundTo<", stored, ">(", converted, ")") : converted;
}

std::string protect(const Tensor& tensor, const std::string& value) {
  return needsToBeOpaque(tensor) ? str("opaque(", value, ")") : value;
}

std::string productType(const Tensor& product, int64_t sharedOffset) {
  const ProductTile& tile = *product.op.tile;
  const std::string operands = storedType(product.op.source);
  const auto isExact = [&](int operand) {
    return product.operands[operand]->type == product.op.source ? "true" : "false";
  };
  if (tile.role == ProductTile::Role::Scores)
    return str("MmaScores<", operands, ", ", isExact(0), ">");
  if (tile.role == ProductTile::Role::Softmax) {
    return str("MmaSoftmax<", operands, ", ", tile.warps, ", ", tile.clusterBlocks, ", ",
               tile.tokens, ", ", tile.rows, ", ", sharedOffset, ">");
  }
  const std::string shape =
      str(tile.lanes, ", ", tile.warps, ", ", tile.rows, ", ", tile.tokens, ", ", sharedOffset);
  if (!tile.usesMma) return str("FmaProduct<", shape, ">");
  const std::string mma =
      str("MmaProduct<", shape, ", ", operands, ", ", isExact(0), ", ", isExact(1), ">");
  return tile.scalesSums ? str("ScaledSums<", mma, ">") : mma;
}

std::string defineReducer(const std::string& name, const Combiner& combiner, Type state) {
  const std::string tuple = storedType(state);
  std::string text = str("struct ", name, " : Combining<", name, "> {\n  static FUSER_DEVICE ",
                         tuple, " combine(", tuple, " earlier, ", tuple, " later) {\n");
  for (const Tensor* tensor : combiner.fusion.sorted()) {
    std::vector<std::string> operands;
    for (const Tensor* operand : tensor->operands) operands.push_back(variable(*operand));
    std::string value;
    if (tensor->op.kind == OpKind::Input) {
      const int input = tensor->layout.buffer;
      value =
          str(input < combiner.fields() ? "earlier" : "later", ".field", input % combiner.fields());
    } else if (tensor->op.kind == OpKind::Constant) {
      value = literal(tensor->op.value, tensor->dtype());
    } else {
      value =
          isView(tensor->op.kind) ? operands[0] : protect(*tensor, pointwise(*tensor, operands));
    }
    text += str("    const ", valueType(tensor->type), " ", variable(*tensor), " = ", value, ";\n");
  }
  const auto field = [&](const Store& store) {
    return str(valueType(state.dtype), "(", variable(*store.tensor), ")");
  };
  return str(text, "    return {", join(combiner.fusion.stores, ", ", field), ", 1};\n  }\n};\n\n");
}

}  // namespace fuser
