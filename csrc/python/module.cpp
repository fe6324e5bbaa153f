// torch_fuser._C. Each file in this folder binds one part, and adds itself through bindings.h.
#include "python/bindings.h"
#include "support/error.h"

namespace fuser {

std::vector<Binder>& binders() {
  static std::vector<Binder> all;
  return all;
}

}  // namespace fuser

// UserError becomes ValueError and the other errors RuntimeError, by pybind11's own rules.
PYBIND11_MODULE(_C, module) {
  pybind11::register_local_exception<fuser::Unsupported>(module, "Unsupported", PyExc_RuntimeError);
  for (const fuser::Binder bind : fuser::binders()) bind(module);
}
