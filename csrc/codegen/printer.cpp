#include "codegen/printer.h"

#include <array>
#include <optional>

#include "codegen/expressions.h"
#include "codegen/source_writer.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

using Kind = Statement::Kind;

class Printer {
 public:
  explicit Printer(const KernelIr& kernel, std::optional<RunBy> part = std::nullopt)
      : kernel_(kernel), part_(part), written_(kernel.fusion->buffers.size()), read_(written_) {}

  PrintedKernel print(const std::string& head) {
    declareHardware();
    const std::string hardware = out_.text();
    statements(kernel_.body);

    std::vector<std::string> parameters;
    for (int i = 0; i < count(written_); ++i) {
      parameters.push_back(str(
          written_[i] ? "" : "const ", storedType(kernel_.fusion->buffers[i].type, *kernel_.fusion),
          (written_[i] && read_[i]) || kernel_.isDependent ? "* " : "* __restrict__ ", "b", i));
    }
    for (int i = 0; i < count(out_.sizeParameters()); ++i) parameters.push_back(str("Index n", i));
    appendAll(parameters, argumentDeclarations_);
    if (crossesCluster_) reducers_ += "  clusterArrive();\n";
    const std::string bits = kernel_.wideIndices ? "int64_t" : "int32_t";
    return {str("using Index = ", bits, ";\nusing Unsigned = u", bits, ";\n\n", definitions_, head,
                join(parameters, ",\n    "), ") {\n", hardware, reducers_,
                out_.text().substr(hardware.size()), "}\n"),
            out_.sizeParameters(), arguments_, headers(), parameters};
  }

 private:
  std::set<std::string> headers() const {
    std::set<std::string> needed = groupHeaders_;
    std::vector<Tensor*> tensors = kernel_.fusion->sorted();
    for (const Combiner* combiner : combiners_) appendAll(tensors, combiner->fusion.sorted());
    for (const Tensor* tensor : tensors) {
      const Op& op = tensor->op;
      if (op.kind == OpKind::Math && !info(op.math).header.empty())
        needed.emplace(info(op.math).header);
      if (op.kind == OpKind::Reduce || op.kind == OpKind::Scan || tensor->type.tuple != Tuple::None)
        needed.insert("reducers.cuh");
      if (op.tile) needed.insert({"thread_group.cuh", "product.cuh"});
      if (op.tile && op.tile->role != ProductTile::Role::Weights) needed.insert("attention.cuh");
      if (op.mode != StoreMode::Set) needed.insert("atomics.cuh");
    }
    return needed;
  }

  std::string reducerName(const Tensor& tensor) {
    if (tensor.type.tuple == Tuple::Fragment) {
      std::string name = str("Product", tensor.number);
      const int64_t offset = kernel_.allocations.at(&tensor).sharedOffset;
      if (products_.insert(&tensor).second)
        definitions_ += str("using ", name, " = ", productType(tensor, offset), ";\n\n");
      return name;
    }
    const Combiner* combiner = tensor.op.combiner.get();
    if (combiner == nullptr) return std::string(info(tensor.op.reducer).deviceName);
    const bool isNew = !contains(combiners_, combiner);
    appendUnique(combiners_, combiner);
    std::string name = str("Combiner", indexOf(combiners_, combiner));
    if (isNew) definitions_ += defineReducer(name, *combiner, tensor.type);
    return name;
  }

  void declareHardware() {
    const int cluster = kernel_.launched(Parallel::Cluster);
    const int lanes = kernel_.launched(Parallel::ThreadX);
    const std::map<Parallel, std::string> sources = {
        {Parallel::BlockX, cluster > 1 ? str("blockIdx.x / ", cluster)
                           : part_     ? "block"
                                       : "blockIdx.x"},
        {Parallel::BlockY, "blockIdx.y"},
        {Parallel::Cluster, str("blockIdx.x % ", cluster)},
        {Parallel::ThreadX, part_ == RunBy::Warp ? str("threadIdx.x % ", lanes) : "threadIdx.x"},
        {Parallel::ThreadY,
         part_ == RunBy::Warp ? str("threadIdx.x % 32 / ", lanes) : "threadIdx.y"}};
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
        out_.open(s.condition == 1 && s.otherwise.empty() ? ""
                                                          : "if (" + out_.index(s.condition) + ")");
        statements(s.body);
        if (!s.otherwise.empty()) out_.openElse();
        statements(s.otherwise);
        return out_.close();
      case Kind::Declare:
        return declare(*s.target.tensor);
      case Kind::Clear:
        if (kernel_.allocations.at(s.target.tensor).packed)
          out_.line(variable(*s.target.tensor) + " = {};");
        return;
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
      case Kind::TileReduce:
        return tileReduce(*s.operands[0].tensor, s.index);
      case Kind::GroupScan:
        return groupScan(s);
      case Kind::GroupSort:
        return groupSort(s);
      case Kind::KeepPacked:
        return out_.line("keepPacked(" + variable(*s.target.tensor) + ");");
      case Kind::WaitCopies:
        if (copies_) out_.line("cpAsyncWait();");
        return;
      case Kind::Barrier:
        return out_.line("syncThreads();");
      case Kind::ClusterWait:
        return out_.line("clusterWait();");
      case Kind::StartNextKernel:
        return out_.line("startNextKernel();");
      case Kind::WaitForPreviousKernel:
        return out_.line("waitForPreviousKernel();");
      case Kind::Multiply:
        return out_.line("next.multiply();");
    }
  }

  void openLoop(const Statement& s) {
    const std::string name = out_.freshName("i");
    constexpr std::array kPragmas = {"FUSER_NO_UNROLL ", "FUSER_UNROLL_SOME ", "FUSER_UNROLL "};
    const char* unroll =
        s.kind == Kind::For ? kPragmas.at(static_cast<size_t>(s.unroll)) : kPragmas.back();
    const std::string range = s.descends ? str(out_.index(s.extent - 1), "; ", name, " >= 0; --")
                                         : str("0; ", name, " < ", out_.index(s.extent), "; ++");
    out_.open(str(unroll, "for (Index ", name, " = ", range, name, ")"));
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
    const bool isTile = tensor.op.tile && tensor.contracts();
    const std::string declaration =
        str(isTile ? reducerName(tensor) + "::State" : valueType(tensor.type), " ", name, "[",
            allocation.elements, "]");
    if (tensor.op.kind != OpKind::Reduce && !has(tensor.op.kind, kOrdered))
      return out_.line(declaration + ";");
    const std::string identity = tensor.op.kind == OpKind::Sort ? str("greatest<", stored, ">()")
                                 : isTile ? reducerName(tensor) + "::identity()"
                                          : str(reducerName(tensor), "::identity<", stored, ">()");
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
      case OpKind::Cast:
      case OpKind::BitCast:
      case OpKind::Field:
        return pointwise(tensor, operands);
      case OpKind::PairBytes:
        return str("pairBytes(", variable(*tensor.operands[0]), ", ",
                   out_.index(s.operands[0].index), ")");
      case OpKind::Collect:
        return str(reducerName(*tensor.operands[0]), "::collect(", out_.index(s.formulas[0]), ")");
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
      case OpKind::Scan:
        if (tensor.op.expr != 0) operands.pop_back();
        return join(operands);
      case OpKind::Reduce:
      case OpKind::Sort:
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
      case OpKind::Scatter:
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
    const std::string right = protect(tensor, value(s));
    if (tensor.op.kind == OpKind::Scan && s.formulas[0] != 0) {
      guarded(s.formulas[0], str(reducerName(tensor), "::add(", element(target), ", ",
                                 read(s.operands.back()), ");"));
    }
    std::string text;
    if (tensor.memory != Memory::Local) {
      text = str(info(tensor.op.mode).deviceName, "(", address(target), ", ", right, ");");
    } else if (tensor.op.kind == OpKind::Reduce || tensor.op.kind == OpKind::Scan) {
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
    const char* once = s.target.tensor->isReadOnce ? ", true" : "";
    out_.line(str("loadVector<", s.extent, once, ">(", variable(*s.target.tensor), ", ",
                  out_.index(s.target.index), ", ", source, ");"));
  }

  void assignVector(const Statement& s) {
    const Tensor& tensor = *s.target.tensor;
    if (tensor.type.tuple == Tuple::Fragment) return addFragment(s);
    const bool reduces = tensor.op.kind == OpKind::Reduce;
    const std::string staged = out_.freshName("vector");
    out_.line(
        str(valueType(reduces ? tensor.dtype() : tensor.type), " ", staged, "[", s.extent, "];"));
    openLoop(s);
    const std::string right = value(s);
    out_.line(str(staged, "[", out_.index(s.index), "] = ", right, ";"));
    out_.close();
    const bool mayBeSplit =
        kernel_.wideIndices && tensor.memory == Memory::Global && tensor.op.mode == StoreMode::Set;
    out_.line(reduces ? str(reducerName(tensor), "::add(", element(s.target), ", ", staged, ");")
                      : str(info(tensor.op.mode).deviceName, "Vector<", s.extent,
                            mayBeSplit ? ", true>(" : ">(", address(s.target), ", ", staged, ");"));
  }

  void addFragment(const Statement& s) {
    const Tensor& product = *s.target.tensor;
    std::vector<std::string> names;
    for (const Tensor* operand : product.operands) {
      names.push_back(out_.freshName("operand"));
      out_.line(str(valueType(operand->type), " ", names.back(), "[", s.extent, "];"));
    }
    openLoop(s);
    for (int i = 0; i < count(names); ++i) {
      const std::string right = read(s.operands[i]);
      out_.line(str(names[i], "[", out_.index(s.index), "] = ", right, ";"));
    }
    out_.close();
    const auto pairs = [&](int i) {
      const bool arePairs =
          product.op.tile->codesArePairs && product.operands[i]->type == DType::Int32;
      return str("pairsOf<", storedType(product.op.source), arePairs ? ", true>(" : ">(", names[i],
                 ")");
    };
    const std::vector<Math>& steps = product.op.tile->steps;
    std::string first = steps.empty() ? names[0] : pairs(0);
    int next = 2;
    for (const Math step : steps) {
      first += str(".", step == Math::Fma ? "fma" : info(step).name, "(", pairs(next++));
      first += step == Math::Fma ? str(", ", pairs(next++), ")") : ")";
    }
    std::vector<std::string> arguments = {element(s.target), first, names[1]};
    arguments.insert(arguments.end(), names.begin() + next, names.end());
    out_.line(str(reducerName(product), "::add(", join(arguments), ");"));
  }

  void tileReduce(const Tensor& tensor, const Expr& buffer) {
    const ProductTile& tile = *tensor.op.tile;
    if (tile.clusterBlocks > 1) {
      reducers_ += str("  ", reducerName(tensor), "::prepare();\n");
      crossesCluster_ = true;
    }
    const std::string into = buffer == 0 ? "" : ", " + out_.index(buffer);
    out_.line(tensor.contracts()
                  ? str(reducerName(tensor), "::finish(", variable(tensor), into, ");")
                  : str("reduceAlongK<", reducerName(tensor), ", ", tile.lanes, ", ", tile.warps,
                        ", ", out_.freshName(""), ">(", variable(tensor), ");"));
  }

  // The type of the statement's group, whose work is in that header.
  std::string threadGroup(const Statement& s, const char* header) {
    groupHeaders_.insert({"thread_group.cuh", header});
    crossesCluster_ |= s.group.acrossCluster;
    const auto flag = [](bool value) { return value ? "true" : "false"; };
    return str("ThreadGroup<", kernel_.launched(Parallel::ThreadX), ", ",
               kernel_.launched(Parallel::ThreadY), ", ", flag(s.group.alongX), ", ",
               flag(s.group.alongY), ", ",
               s.group.acrossCluster ? kernel_.launched(Parallel::Cluster) : 1, ">");
  }

  void groupScan(const Statement& s) {
    const Tensor& tensor = *s.target.tensor;
    const std::string site = out_.freshName("");
    reducers_ += str("  GroupScan<", reducerName(tensor), ", ", storedType(tensor.type), ", ",
                     threadGroup(s, "group_scan.cuh"), ", ", site, ", ", s.extent, ", ", s.width,
                     ", ", tensor.op.reverse ? "true" : "false", ", ",
                     tensor.op.exclusive ? "true" : "false", "> groupScan", site, ";\n");
    out_.line(str("groupScan", site, "(", variable(tensor), ");"));
  }

  void groupSort(const Statement& s) {
    const Tensor& tensor = *s.target.tensor;
    out_.line(str("groupSort<", threadGroup(s, "group_sort.cuh"), ", ", toString(tensor.op.value),
                  ">(", variable(tensor), ");"));
  }

  void groupReduce(const Statement& s) {
    const Tensor& first = *s.operands[0].tensor;
    const std::string site = out_.freshName("");
    reducers_ += str("  GroupReduce<", reducerName(first), ", ", storedType(first.type), ", ",
                     threadGroup(s, "group_reduce.cuh"), ", ", site, "> groupReduce", site, ";\n");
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
  const std::optional<RunBy> part_;
  SourceWriter out_;
  std::vector<bool> written_;  // by buffer
  std::vector<bool> read_;
  std::vector<int> arguments_;
  std::vector<std::string> argumentDeclarations_;
  std::string reducers_;     // the objects that work across threads
  std::string definitions_;  // of the combiners
  std::vector<const Combiner*> combiners_;
  std::set<const Tensor*> products_;
  std::set<std::string> groupHeaders_;
  bool crossesCluster_ = false;
  bool copies_ = false;
};

}  // namespace

PrintedKernel printKernel(const KernelIr& kernel, const std::string& name, int minimumBlocks) {
  const int threads = kernel.launched(Parallel::ThreadX) * kernel.launched(Parallel::ThreadY);
  return Printer(kernel).print(kernelHead(name, threads, minimumBlocks));
}

PrintedKernel printDeviceFunction(const KernelIr& kernel, const std::string& name) {
  return Printer(kernel).print(str("FUSER_DEVICE void ", name, "(\n    "));
}

PrintedKernel printPart(const KernelIr& kernel, const std::string& name, RunBy runBy) {
  const std::string head = str("FUSER_DEVICE void ", name, "(\n    uint32_t block,\n    ");
  return Printer(kernel, runBy)
      .print(runBy == RunBy::Warp ? str("template <class Sums>\n", head, "Sums& next,\n    ")
                                  : head);
}

std::string kernelHead(const std::string& name, int threads, int minimumBlocks) {
  return str("FUSER_KERNEL(", threads, ", ", minimumBlocks, ") ", name, "(\n    ");
}

}  // namespace fuser
