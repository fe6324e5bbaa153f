// Turns the library's warnings into Python's.
#include "torch/warning.h"

#include "python/bindings.h"

namespace fuser {
namespace {

void warnInPython(const std::string& message) {
  const py::gil_scoped_acquire gil;
  // A compiler's output may be in any encoding, which "%s" tolerates.
  if (PyErr_WarnFormat(PyExc_UserWarning, 1, "%s", message.c_str()) < 0) {
    throw py::error_already_set();
  }
}

void bindWarnings(py::module_& /*module*/) {
  setWarningHandler(warnInPython);
  const py::cpp_function uninstall([] { setWarningHandler(nullptr); });
  py::module_::import("atexit").attr("register")(uninstall);
}

const Bindings kBindings(bindWarnings);

}  // namespace
}  // namespace fuser
