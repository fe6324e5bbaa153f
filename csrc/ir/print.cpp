// The IR as text.
#include <array>
#include <string_view>

#include "ir/fusion.h"
#include "support/containers.h"
#include "support/text.h"

namespace fuser {

std::string toString(const Op& op) {
  constexpr std::array<std::string_view, 21> kKinds = {
      "input",  "constant", "argument", "iota", "math",    "cast",      "field",
      "check",  "reduce",   "partials", "copy", "permute", "unsqueeze", "squeeze",
      "expand", "reshape",  "slice",    "pad",  "cat",     "gather",    "read"};
  constexpr std::array<std::string_view, 8> kReducers = {"sum",     "prod",    "amax",   "amin",
                                                         "moments", "max_sum", "argmax", "argmin"};
  const std::string_view kind = kKinds.at(static_cast<size_t>(op.kind));
  switch (op.kind) {
    case OpKind::Math:
      return std::string(info(op.math).name);
    case OpKind::Reduce:
      return std::string(kReducers.at(static_cast<size_t>(op.reducer)));
    case OpKind::Cast:
      return op.optional ? "optional_cast" : "cast";
    case OpKind::Constant:
    case OpKind::Pad:
      return str(kind, "<", toString(op.value), ">");
    case OpKind::Argument:
    case OpKind::Field:
    case OpKind::Cat:
      return str(kind, "<", op.position, ">");
    case OpKind::Iota:
    case OpKind::CheckIndex:
    case OpKind::Read:
      return str(kind, "<", op.expr, op.condition == 1 ? "" : str(" if ", op.condition), ">");
    default:
      return std::string(kind);
  }
}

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
    text += str("store ", tensor->name(), " in buffer ", layout.buffer, " at ", layout.offset,
                " with strides [", join(layout.strides), "]\n");
  }
  return text;
}

}  // namespace fuser
