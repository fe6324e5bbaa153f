// Several kernels as parts of one, each on a range of its blocks. One list of axes cannot hold the
// products for queries, keys and values, whose widths differ.
#include "codegen/printer.h"
#include "runtime/plan.h"
#include "support/containers.h"
#include "support/text.h"

namespace fuser {

PlannedKernel joinParts(const std::vector<PlannedKernel>& parts, const std::string& name,
                        int minimumBlocks) {
  PlannedKernel whole{.source = parts[0].source,
                      .blocksY = 1,
                      .scheduler = parts[0].scheduler,
                      .cuts = parts[0].cuts};
  whole.source.name = name;
  for (const PlannedKernel& part : parts)
    whole.source.threadsX = std::max(whole.source.threadsX, part.source.threadsX);
  std::string functions;
  std::string calls;
  std::vector<std::string> buffers;
  std::vector<std::string> sizes;
  std::vector<std::string> arguments;
  std::string start = "0";
  for (int i = 0; i < count(parts); ++i) {
    const PlannedKernel& part = parts[i];
    std::vector<std::string> passed = {str("blockIdx.x - ", start)};
    for (const std::string& declaration : part.parameters) {
      const int position = count(passed) - 1 - count(part.buffers);
      const bool isSize = position >= 0 && position < count(part.sizes);
      (position < 0 ? buffers
       : isSize     ? sizes
                    : arguments)
          .push_back(str(isSize ? str("part", i, "::") : "", declaration, "_", i));
      passed.push_back(str(declaration.substr(declaration.rfind(' ') + 1), "_", i));
    }
    appendAll(whole.buffers, part.buffers);
    appendAll(whole.writes, part.writes);
    appendAll(whole.sizes, part.sizes);
    appendAll(whole.arguments, part.arguments);
    for (const int statement : part.statements) appendUnique(whole.statements, statement);
    whole.blocksX = whole.blocksX + part.blocksX;
    whole.bytesMoved = whole.bytesMoved + part.bytesMoved;
    whole.source.sharedBytes = std::max(whole.source.sharedBytes, part.source.sharedBytes);
    if (whole.source.headers && part.source.headers)
      whole.source.headers->insert(part.source.headers->begin(), part.source.headers->end());

    std::string end = toString(whole.blocksX);
    if (!whole.blocksX.isConstant()) {
      end = str("end", i);
      sizes.push_back("uint32_t " + end);
      whole.sizes.push_back(whole.blocksX);
    }
    functions +=
        str("namespace part", i, " {\n", part.source.code, "}  // namespace part", i, "\n\n");
    std::string call = str("part", i, "::", part.source.name, "(", join(passed), ")");
    if (part.source.threadsX < whole.source.threadsX)
      call = str("threadIdx.x < ", part.source.threadsX, " ? ", call, " : void()");
    calls += str("  ", i + 1 < count(parts) ? str("if (blockIdx.x < ", end, ") return ") : "", call,
                 ";\n");
    start = end;
  }
  std::ranges::sort(whole.statements);
  appendAll(buffers, sizes);
  appendAll(buffers, arguments);
  whole.source.code = str(functions, kernelHead(name, whole.source.threadsX, minimumBlocks),
                          join(buffers, ",\n    "), ") {\n", calls, "}\n");
  return whole;
}

}  // namespace fuser
