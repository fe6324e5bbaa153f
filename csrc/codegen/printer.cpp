#include "codegen/printer.h"

#include <array>
#include <charconv>
#include <cmath>
#include <string_view>

#include "codegen/source_writer.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

using Kind = Statement::Kind;

// As it lies in memory.
std::string storedType(Type type) {
  const std::string_view element = info(type.dtype).deviceName;
  if (type.tuple == Tuple::None) return std::string(element);
  return str(info(type.tuple).deviceName, "<", element, ">");
}

// The same, in a kernel of this fusion.
std::string storedType(Type type, const Fusion& fusion) {
  const bool wraps = fusion.keepsNanBits && isNarrowFloat(type.dtype) && !isFloat8(type.dtype);
  return wraps ? str("WithNanBits<", storedType(type), ">") : storedType(type);
}

std::string valueType(Type type) { return storedType({computeType(type.dtype), type.tuple}); }

std::string_view reducerName(const Tensor& tensor) { return info(tensor.op.reducer).deviceName; }

// Whether the value may become an integer minimum or maximum, or 16-bit arithmetic, which ptxas can
// get wrong. See `opaque` in device/intrinsics.cuh.
bool needsToBeOpaque(const Tensor& tensor) {
  if (isFloating(tensor.dtype()) || tensor.dtype() == DType::Bool) return false;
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

// After its op: exp_7.
std::string variable(const Tensor& tensor) {
  const std::string op = toString(tensor.op);
  return str(op.substr(0, op.find('<')), "_", tensor.number);
}

class Printer {
 public:
  explicit Printer(const KernelIr& kernel)
      : kernel_(kernel), written_(kernel.fusion->buffers.size()), read_(written_) {}

  PrintedKernel print(const std::string& name, int minimumBlocks) {
    declareHardware();
    const std::string hardware = out_.text();
    statements(kernel_.body);

    std::vector<std::string> parameters;
    for (int i = 0; i < count(written_); ++i) {
      parameters.push_back(str(written_[i] ? "" : "const ",
                               storedType(kernel_.fusion->buffers[i].type, *kernel_.fusion),
                               written_[i] && read_[i] ? "* " : "* __restrict__ ", "b", i));
    }
    for (int i = 0; i < count(out_.sizeParameters()); ++i) parameters.push_back(str("Index n", i));
    appendAll(parameters, argumentDeclarations_);
    if (crossesCluster_) reducers_ += "  clusterArrive();\n";
    const std::string bits = kernel_.wideIndices ? "int64_t" : "int32_t";
    return {str("using Index = ", bits, ";\nusing Unsigned = u", bits, ";\n\nFUSER_KERNEL(",
                kernel_.launched(Parallel::ThreadX) * kernel_.launched(Parallel::ThreadY), ", ",
                minimumBlocks, ") ", name, "(\n    ", join(parameters, ",\n    "), ") {\n",
                hardware, reducers_, out_.text().substr(hardware.size()), "}\n"),
            out_.sizeParameters(), arguments_, headers()};
  }

 private:
  std::set<std::string> headers() const {
    std::set<std::string> needed;
    for (const Tensor* tensor : kernel_.fusion->sorted()) {
      const Op& op = tensor->op;
      if (op.kind == OpKind::Math && !info(op.math).header.empty())
        needed.emplace(info(op.math).header);
      if (op.kind == OpKind::Reduce || tensor->type.tuple != Tuple::None)
        needed.insert("reducers.cuh");
    }
    if (!reducers_.empty()) needed.insert("group_reduce.cuh");
    return needed;
  }

  void declareHardware() {
    const int cluster = kernel_.launched(Parallel::Cluster);
    const std::map<Parallel, std::string> sources = {
        {Parallel::BlockX, cluster > 1 ? str("blockIdx.x / ", cluster) : "blockIdx.x"},
        {Parallel::BlockY, "blockIdx.y"},
        {Parallel::Cluster, str("blockIdx.x % ", cluster)},
        {Parallel::ThreadX, "threadIdx.x"},
        {Parallel::ThreadY, "threadIdx.y"}};
    for (const auto& [parallel, hardware] : kernel_.hardware) {
      if (hardware.index.isConstant()) continue;
      out_.line(str("const Index ", hardware.index.name(), " = ", sources.at(parallel), ";"));
      out_.bind(hardware.index, hardware.index.name());
    }
  }

  void statements(const std::vector<Statement>& list) {
    for (const Statement& each : list) statement(each);
  }

  void statement(const Statement& s) {
    switch (s.kind) {
      case Kind::For:
        openLoop(s);
        statements(s.body);
        return out_.close();
      case Kind::If:
        out_.open("if (" + out_.index(s.condition) + ")");
        statements(s.body);
        if (!s.otherwise.empty()) out_.openElse();
        statements(s.otherwise);
        return out_.close();
      case Kind::Declare:
        return declare(*s.target.tensor);
      case Kind::Bind: {
        const std::string name = out_.freshName("g");
        out_.line(str("const Index ", name, " = ", read(s.operands[0]), ";"));
        return out_.bind(s.index, name);
      }
      case Kind::Assign:
        return assign(s);
      case Kind::LoadVector:
        return loadVector(s);
      case Kind::AssignVector:
        return assignVector(s);
      case Kind::Prefetch:
        return guarded(s.operands[0].condition, "prefetch(" + address(s.operands[0]) + ");");
      case Kind::GroupReduce:
        return groupReduce(s);
      case Kind::KeepPacked:
        return out_.line("keepPacked(" + variable(*s.target.tensor) + ");");
      case Kind::WaitCopies:
        if (copies_) out_.line("cpAsyncWait();");
        return;
      case Kind::Barrier:
        return out_.line("syncThreads();");
      case Kind::ClusterWait:
        return out_.line("clusterWait();");
    }
  }

  void openLoop(const Statement& s) {
    const std::string name = out_.freshName("i");
    constexpr std::array kPragmas = {"FUSER_NO_UNROLL ", "FUSER_UNROLL_SOME ", "FUSER_UNROLL "};
    const char* unroll =
        s.kind == Kind::For ? kPragmas.at(static_cast<size_t>(s.unroll)) : kPragmas.back();
    out_.open(str(unroll, "for (Index ", name, " = 0; ", name, " < ", out_.index(s.extent), "; ++",
                  name, ")"));
    out_.bind(s.index, name);
  }

  void guarded(const Expr& condition, const std::string& text) {
    out_.line(condition == 1 ? text : str("if (", out_.index(condition), ") ", text));
  }

  void declare(const Tensor& tensor) {
    const Allocation& allocation = kernel_.allocations.at(&tensor);
    const std::string name = variable(tensor);
    const std::string stored = storedType(tensor.type, tensor.fusion);
    if (tensor.memory == Memory::Shared) {
      return out_.line(str(stored, "* const ", name, " = sharedMemory<", stored, ">(",
                           allocation.sharedOffset, ");"));
    }
    if (allocation.packed)
      return out_.line(str("Packed<", stored, ", ", allocation.elements, "> ", name, ";"));
    const std::string declaration =
        str(valueType(tensor.type), " ", name, "[", allocation.elements, "]");
    if (tensor.op.kind != OpKind::Reduce) return out_.line(declaration + ";");
    const std::string identity = str(reducerName(tensor), "::identity<", stored, ">()");
    if (allocation.elements == 1) return out_.line(str(declaration, " = {", identity, "};"));
    out_.line(declaration + ";");
    out_.line(str("FUSER_UNROLL for (int i = 0; i < ", allocation.elements, "; ++i) ", name,
                  "[i] = ", identity, ";"));
  }

  std::string address(const TensorIndex& access) {
    const Tensor& tensor = *access.tensor;
    std::string base = variable(tensor);
    if (tensor.memory == Memory::Global) {
      (tensor.hasLoops() ? written_ : read_)[tensor.layout.buffer] = true;
      base = str("b", tensor.layout.buffer);
    }
    if (access.index == 0) return base;
    const std::string offset = out_.index(access.index);
    return offset.find(' ') == std::string::npos ? str(base, " + ", offset)
                                                 : str(base, " + (", offset, ")");
  }

  std::string element(const TensorIndex& access) {
    const std::string name = variable(*access.tensor);
    return kernel_.allocations.at(access.tensor).scalar
               ? name
               : str(name, "[", out_.index(access.index), "]");
  }

  std::string argument(const Tensor& tensor) {
    const DType passed = isFloating(tensor.dtype())      ? DType::Double
                         : tensor.dtype() == DType::Bool ? DType::Bool
                                                         : DType::Int64;
    if (!contains(arguments_, tensor.op.position)) {
      argumentDeclarations_.push_back(str(storedType(passed), " a", arguments_.size()));
      arguments_.push_back(tensor.op.position);
    }
    const std::string name = str("a", indexOf(arguments_, tensor.op.position));
    return passed == tensor.dtype() ? name : str(valueType(tensor.type), "(", name, ")");
  }

  std::string read(const TensorIndex& access) {
    const Tensor& tensor = *access.tensor;
    if (tensor.op.kind == OpKind::Constant) return literal(tensor.op.value, tensor.dtype());
    if (tensor.op.kind == OpKind::Argument) return argument(tensor);
    const std::string value =
        tensor.memory == Memory::Local ? element(access) : "load(" + address(access) + ")";
    if (access.condition == 1) return value;
    return str("(", out_.index(access.condition), " ? ", value, " : ", valueType(tensor.type),
               "{})");
  }

  static std::string math(const Tensor& tensor, const std::vector<std::string>& operands) {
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

  // The right-hand side. For a reduction, what is added.
  std::string value(const Statement& s) {
    const Tensor& tensor = *s.target.tensor;
    std::vector<std::string> operands;
    operands.reserve(s.operands.size());
    for (const TensorIndex& access : s.operands) operands.push_back(read(access));
    switch (tensor.op.kind) {
      case OpKind::Iota:
        return out_.index(s.formulas[0]);
      case OpKind::Math:
        return math(tensor, operands);
      case OpKind::Cast: {
        std::string converted = operands[0];
        if (valueType(tensor.type) != valueType(s.operands[0].tensor->type)) {
          converted = str("convert<", valueType(tensor.type), ">(", converted, ")");
        }
        return isNarrowFloat(tensor.dtype())
                   ? str("roundTo<", storedType(tensor.type, tensor.fusion), ">(", converted, ")")
                   : converted;
      }
      case OpKind::BitCast:
        return str("reinterpret<", storedType(tensor.type, tensor.fusion), ", ",
                   storedType(tensor.op.source, tensor.fusion), ">(", operands[0], ")");
      case OpKind::Field:
        return str(operands[0], ".field", tensor.op.position);
      case OpKind::CheckIndex: {
        const std::string extent = out_.index(s.formulas[0]);
        return str("checkIndex(", operands[0], ", ", extent, ", ", out_.index(s.formulas[1]), ")");
      }
      case OpKind::Pad:
      case OpKind::Cat: {
        std::string text;
        for (int i = 0; i < count(operands); ++i)
          text += str(out_.index(s.formulas[i]), " ? ", operands[i], " : ");
        return text + literal(tensor.op.value, tensor.dtype());
      }
      case OpKind::Reduce:
      case OpKind::Copy:
      case OpKind::Permute:
      case OpKind::Unsqueeze:
      case OpKind::Squeeze:
      case OpKind::Expand:
      case OpKind::Reshape:
      case OpKind::Slice:
      case OpKind::Gather:
      case OpKind::Read:
      case OpKind::Write:
      case OpKind::Partials:
        return join(operands);
      case OpKind::Input:
      case OpKind::Constant:
      case OpKind::Argument:
        break;
    }
    throw InternalError(str(tensor.name(), " is never assigned"));
  }

  void assign(const Statement& s) {
    const TensorIndex& target = s.target;
    const Tensor& tensor = *target.tensor;
    const std::string right = needsToBeOpaque(tensor) ? str("opaque(", value(s), ")") : value(s);
    std::string text;
    if (tensor.memory != Memory::Local) {
      text = str(tensor.op.mode == StoreMode::Add ? "storeAdd(" : "store(", address(target), ", ",
                 right, ");");
    } else if (tensor.op.kind == OpKind::Reduce) {
      text = str(reducerName(tensor), "::add(", element(target), ", ", right, ");");
    } else if (kernel_.allocations.at(&tensor).packed) {
      text = str(variable(tensor), ".set(", out_.index(target.index), ", ", right, ");");
    } else if (kernel_.allocations.at(&tensor).scalar) {
      return out_.line(
          str("const ", valueType(tensor.type), " ", variable(tensor), " = ", right, ";"));
    } else {
      text = str(element(target), " = ", right, ";");
    }
    guarded(target.condition, text);
  }

  void loadVector(const Statement& s) {
    const std::string source = address(s.operands[0]);
    if (s.target.tensor->memory == Memory::Shared) {
      copies_ = true;
      return out_.line(str("copyAsync<", s.extent, ">(", address(s.target), ", ", source, ");"));
    }
    out_.line(str("loadVector<", s.extent, ">(", variable(*s.target.tensor), ", ",
                  out_.index(s.target.index), ", ", source, ");"));
  }

  void assignVector(const Statement& s) {
    const Tensor& tensor = *s.target.tensor;
    const bool reduces = tensor.op.kind == OpKind::Reduce;
    const std::string staged = out_.freshName("vector");
    out_.line(
        str(valueType(reduces ? tensor.dtype() : tensor.type), " ", staged, "[", s.extent, "];"));
    openLoop(s);
    const std::string right = value(s);
    out_.line(str(staged, "[", out_.index(s.index), "] = ", right, ";"));
    out_.close();
    out_.line(reduces ? str(reducerName(tensor), "::add(", element(s.target), ", ", staged, ");")
                      : str("storeVector<", s.extent, ">(", address(s.target), ", ", staged, ");"));
  }

  void groupReduce(const Statement& s) {
    const Tensor& first = *s.operands[0].tensor;
    const std::string site = out_.freshName("");
    const auto flag = [](bool value) { return value ? "true" : "false"; };
    reducers_ +=
        str("  GroupReduce<", reducerName(first), ", ", storedType(first.type), ", ThreadGroup<",
            kernel_.launched(Parallel::ThreadX), ", ", kernel_.launched(Parallel::ThreadY), ", ",
            flag(s.group.alongX), ", ", flag(s.group.alongY), ", ",
            s.group.acrossCluster ? kernel_.launched(Parallel::Cluster) : 1, ">, ", site,
            "> groupReduce", site, ";\n");
    crossesCluster_ |= s.group.acrossCluster;
    if (s.operands.size() == 1)
      return out_.line(str("groupReduce", site, "(", variable(first), ");"));
    out_.line(str(
        storedType(first.type), " together", site, "[] = {",
        join(s.operands, ", ", [&](const TensorIndex& access) { return element(access); }), "};"));
    out_.line(str("groupReduce", site, "(together", site, ");"));
    for (int i = 0; i < count(s.operands); ++i)
      out_.line(str(element(s.operands[i]), " = together", site, "[", i, "];"));
  }

  const KernelIr& kernel_;
  SourceWriter out_;
  std::vector<bool> written_;  // by buffer
  std::vector<bool> read_;
  std::vector<int> arguments_;
  std::vector<std::string> argumentDeclarations_;
  std::string reducers_;
  bool crossesCluster_ = false;
  bool copies_ = false;
};

}  // namespace

PrintedKernel printKernel(const KernelIr& kernel, const std::string& name, int minimumBlocks) {
  return Printer(kernel).print(name, minimumBlocks);
}

}  // namespace fuser
