// How a file adds its part to torch_fuser._C:
//
//   void bindThing(py::module_& module) { module.def(...); }
//   const Bindings kBindings(bindThing);
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <vector>

namespace fuser {

namespace py = pybind11;

using Binder = void (*)(py::module_&);
std::vector<Binder>& binders();

struct Bindings {
  explicit Bindings(Binder binder) { binders().push_back(binder); }
};

}  // namespace fuser
