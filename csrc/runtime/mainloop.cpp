// The kernel of a large matmul: device/matmul.cuh, which calls the generated epilogue.
#include "codegen/expressions.h"
#include "codegen/printer.h"
#include "runtime/plan.h"
#include "support/containers.h"
#include "support/text.h"

namespace fuser {
namespace {

// The parameters stand in the order that PlannedKernel gives: buffers, sizes, arguments, matrices.
class Wrapper {
 public:
  Wrapper(PlannedKernel epilogue, const Mainloop& mainloop)
      : mainloop_(mainloop), kernel_(std::move(epilogue)), type_(storedType(mainloop.dtype)) {
    const std::vector<int> buffers = std::exchange(kernel_.buffers, {});
    const std::vector<bool> writes = std::exchange(kernel_.writes, {});
    for (const std::string& declaration : kernel_.parameters) {
      const int position = count(passed_);
      const bool isBuffer = position < count(buffers);
      if (isBuffer && buffers[position] == mainloop.staged) {
        const std::string pointer = declaration.substr(0, declaration.find('*') + 1);
        passed_.push_back(str("reinterpret_cast<", pointer, ">(half)"));
        continue;
      }
      passed_.push_back(declaration.substr(declaration.rfind(' ') + 1));
      if (isBuffer) {
        addBuffer(buffers[position], writes[position], declaration);
      } else {
        (position < count(buffers) + count(kernel_.sizes) ? sizes_ : rest_).push_back(declaration);
      }
    }
  }

  PlannedKernel wrap(const std::string& name) {
    const std::string operands = describeOperands();
    const auto flag = [](bool value) { return value ? "true" : "false"; };
    const std::string mainloop =
        str("Matmul<", type_, ", ", mainloop_.b.size(), ", ", flag(mainloop_.a.isAlongK), ", ",
            flag(mainloop_.b[0].isAlongK), ", ", flag(!mainloop_.biases.empty()), ", ",
            flag(mainloop_.defers), ", ", flag(mainloop_.showsWholeRows), ">");
    std::vector<std::string> parameters = buffers_;
    appendAll(parameters, sizes_);
    appendAll(parameters, rest_);

    KernelSource& source = kernel_.source;
    source.code +=
        str("\nusing Mainloop = ", mainloop,
            ";\nstatic_assert(Mainloop::kSharedBytes == ", Mainloop::kSharedBytes, ");\n\n",
            kernelHead(name, Mainloop::kThreads, 1), join(parameters, ",\n    "),
            ") {\n  Mainloop::run(", operands, ", [=](uint32_t block, const ", type_,
            "* half, Mainloop::Sums& next) {\n    ", source.name, "(block, next, ", join(passed_),
            ");\n  });\n}\n");
    source.name = name;
    source.threadsX = Mainloop::kThreads;
    source.threadsY = 1;
    source.clusterBlocks = 2;
    source.sharedBytes = Mainloop::kSharedBytes;
    source.architectureSuffix = "a";
    if (source.headers) source.headers->insert({"hopper_intrinsics.cuh", "matmul.cuh"});
    kernel_.blocksX = 2 * mainloop_.clusters;
    return std::move(kernel_);
  }

 private:
  void addBuffer(int buffer, bool writes, const std::string& declaration) {
    kernel_.buffers.push_back(buffer);
    kernel_.writes.push_back(writes);
    buffers_.push_back(declaration);
  }

  std::string size(const Expr& value, const std::string& type, const std::string& name) {
    if (value.isConstant()) return toString(value);
    kernel_.sizes.push_back(value);
    sizes_.push_back(str(type, " ", name));
    return name;
  }

  // The kernel has no use for the pointer, but the plan must know who reads the buffer.
  std::string tensorMap(const MatmulOperand& operand) {
    const std::string name = str("map", kernel_.matrices.size());
    addBuffer(operand.buffer, /*writes=*/false, "const void*");
    kernel_.matrices.push_back(operand);
    rest_.push_back("FUSER_IN_PLACE TensorMap " + name);
    return "&" + name;
  }

  // A MatmulOperands.
  std::string describeOperands() {
    const std::string a = tensorMap(mainloop_.a);
    std::vector<std::string> b;
    for (const MatmulOperand& operand : mainloop_.b) b.push_back(tensorMap(operand));
    std::vector<std::string> biases(b.size(), "nullptr");
    std::vector<std::string> strides(b.size(), "0");
    for (const auto& [product, buffer, offset, stride] : mainloop_.biases) {
      const std::string name = str("bias", product);
      addBuffer(buffer, /*writes=*/false, str("const ", type_, "* ", name));
      biases[product] = str(name, " + ", size(offset, "int64_t", name + "Offset"));
      strides[product] = size(stride, "int64_t", name + "Stride");
    }
    addBuffer(mainloop_.counter, /*writes=*/true, "uint32_t* tilesTaken");
    const auto twice = [](const auto& each) { return str("{", each[0], ", ", each.back(), "}"); };
    const std::vector<std::string> fields = {a,
                                             twice(b),
                                             twice(biases),
                                             twice(strides),
                                             "tilesTaken",
                                             size(mainloop_.m, "uint32_t", "m"),
                                             size(mainloop_.n, "uint32_t", "n"),
                                             size(mainloop_.k, "uint32_t", "k")};
    return str("{", join(fields), "}");
  }

  const Mainloop& mainloop_;
  PlannedKernel kernel_;
  const std::string type_;
  std::vector<std::string> buffers_;  // declarations
  std::vector<std::string> sizes_;
  std::vector<std::string> rest_;
  std::vector<std::string> passed_;  // to the epilogue
};

}  // namespace

PlannedKernel wrapInMainloop(PlannedKernel epilogue, const Mainloop& mainloop,
                             const std::string& name) {
  return Wrapper(std::move(epilogue), mainloop).wrap(name);
}

}  // namespace fuser
