// The switch of the TorchScript pass, and the table of ops for the docs.
#include <torch_fuser/torch_fuser.h>

#include "program/op_table.h"
#include "python/bindings.h"

namespace fuser {
namespace {

void bindScript(py::module_& module) {
  module.def("enable", torch_fuser::enable);
  module.def("disable", torch_fuser::disable);
  module.def("is_enabled", torch_fuser::isEnabled);
  module.def("op_table", [] {
    py::list ops;
    for (const auto& [name, op] : OpTable::instance().all()) {
      ops.append(py::make_tuple(name, op.family, toString(op.parameters)));
    }
    return ops;
  });
}

const Bindings kBindings(bindScript);

}  // namespace
}  // namespace fuser
