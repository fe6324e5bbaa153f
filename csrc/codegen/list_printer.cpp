#include "codegen/list_printer.h"

#include "codegen/source_writer.h"
#include "support/containers.h"
#include "support/text.h"

namespace fuser {

std::string printListKernel(const PrintedKernel& work, const ListKernelText& kernel) {
  SourceWriter body;
  body.line("const Item& item = table.itemOfBlock();");
  if (kernel.chunk > 0) {
    body.line("const Index chunk = blockIdx.x - item.place.firstBlock;");
    body.line(str("const Index length = lengthOfChunk<", kernel.chunk, ">(item.place, chunk);"));
  } else {
    body.line("const Index length = item.place.length;");
  }
  const Expr length = Expr::index("length", kernel.length.range().high + 1);
  body.bind(length, "length");

  std::string fields = "  ListPlace place;\n";
  std::vector<std::string> parameters = {
      str("FUSER_IN_PLACE ListTable<Item, ", kernel.capacity, "> table")};
  std::vector<std::string> operands;
  const auto pass = [&](const std::vector<ListParameter>& list, char stem) {
    for (int i = 0; i < count(list); ++i) {
      const auto& [type, isShared, step] = list[i];
      if (isShared) {
        parameters.push_back(str(type, ' ', stem, i));
      } else {
        fields += str("  alignas(8) ", type, ' ', stem, i, ";\n");
      }
      operands.push_back(
          str(isShared ? "" : "item.", stem, i, step == 0 ? "" : str(" + ", step, " * chunk")));
    }
  };
  pass(kernel.buffers, 'b');
  for (const Expr& size : work.sizes)
    operands.push_back(body.index(substitute(size, {kernel.length}, {length})));
  pass(kernel.arguments, 'a');
  body.line(str(kListWork, "(", join(operands, ",\n       "), ");"));

  return str(work.code, "\nstruct Item {\n", fields, "};\n\nFUSER_KERNEL(", kernel.threads, ", ",
             kernel.minimumBlocks, ") ", kernel.name, "(\n    ", join(parameters, ",\n    "),
             ") {\n", body.text(), "}\n");
}

}  // namespace fuser
