// The IR as text.
#include "ir/fusion.h"
#include "support/containers.h"
#include "support/text.h"

namespace fuser {

std::string toString(const Tensor& tensor) {
  std::string text =
      str(tensor.name(), ": ", toString(tensor.type), toString(tensor.logical), " = ",
          toString(tensor.op), "(",
          join(tensor.operands, ", ", [](const Tensor* operand) { return operand->name(); }), ")");
  if (tensor.memory == Memory::Shared) text += " in shared memory";
  if (tensor.memory == Memory::Global) text += str(" in buffer ", tensor.layout.buffer);
  if (tensor.inlinePosition > 0) text += str(" inlined at ", tensor.inlinePosition);
  if (tensor.root != tensor.logical) text += "\n    root " + toString(tensor.root);
  if (tensor.loop != tensor.logical) text += "\n    loop " + toString(tensor.loop);
  if (!tensor.allocation.empty()) text += "\n    allocation " + toString(tensor.allocation);
  return text;
}

std::string toString(const Fusion& fusion) {
  std::string text;
  for (const Tensor* tensor : fusion.sorted()) text += toString(*tensor) + "\n";
  for (const auto& [tensor, layout] : fusion.stores) {
    if (has(tensor->op.kind, kWrites)) continue;  // its line has the address
    text += str("store ", tensor->name(), " in buffer ", layout.buffer, " at ", layout.offset,
                " with strides [", join(layout.strides), "]\n");
  }
  return text;
}

}  // namespace fuser
