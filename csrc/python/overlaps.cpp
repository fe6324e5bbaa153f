// Where the arguments of a call lie: in the memory of one that the call writes to, misaligned, or
// with other strides than expected.
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "python/bindings.h"

namespace fuser {
namespace {

struct Span {
  int64_t begin = 0;
  int64_t end = 0;
  int position = 0;
  bool isWritten = false;
};

// False for a wrapper or a fake tensor, which have no memory of their own.
bool hasMemory(const at::Tensor& tensor) {
  return tensor.layout() == c10::kStrided && !tensor.is_nested() && tensor.has_storage() &&
         !tensor.key_set().has_any(c10::python_ks | c10::functorch_transforms_ks) &&
         !tensor.is_meta() && tensor.numel() > 0 && tensor.storage().data() != nullptr;
}

Span spanOf(const at::Tensor& tensor, int position) {
  int64_t last = 0;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    last += (tensor.size(axis) - 1) * tensor.stride(axis);
  }
  const auto begin = reinterpret_cast<int64_t>(tensor.const_data_ptr());
  return {begin, begin + (last + 1) * tensor.element_size(), position};
}

// Two positions, the lesser first, and how many bytes after the first the second tensor starts.
using Overlap = std::tuple<int, int, int64_t>;

// Compares first and last bytes only, so tensors that interleave are listed too. The CPU and the
// GPUs share one address space.
std::vector<Overlap> findOverlaps(const py::tuple& values, const std::vector<bool>& isWritten) {
  std::vector<Span> spans;
  for (size_t i = 0; i < values.size(); ++i) {
    PyObject* value = PyTuple_GET_ITEM(values.ptr(), i);
    if (!THPVariable_Check(value) || !hasMemory(THPVariable_Unpack(value))) continue;
    spans.push_back(spanOf(THPVariable_Unpack(value), static_cast<int>(i)));
    spans.back().isWritten = isWritten.at(i);
  }
  std::ranges::sort(spans, {}, &Span::begin);
  std::vector<Overlap> overlaps;
  for (auto low = spans.begin(); low != spans.end(); ++low) {
    for (auto high = low + 1; high != spans.end() && high->begin < low->end; ++high) {
      if (!low->isWritten && !high->isWritten) continue;
      const auto [first, second] = std::ranges::minmax(*low, *high, {}, &Span::position);
      overlaps.emplace_back(first.position, second.position, second.begin - first.begin);
    }
  }
  std::ranges::sort(overlaps);
  return overlaps;
}

std::vector<int> findMisaligned(const py::list& values, uintptr_t bytes) {
  std::vector<int> positions;
  for (size_t i = 0; i < values.size(); ++i) {
    PyObject* value = PyList_GET_ITEM(values.ptr(), i);
    if (THPVariable_Check(value) &&
        reinterpret_cast<uintptr_t>(THPVariable_Unpack(value).const_data_ptr()) % bytes != 0)
      positions.push_back(static_cast<int>(i));
  }
  return positions;
}

// The strides that some arguments should have, by position.
struct ExpectedStrides {
  std::map<int, std::vector<int64_t>> strides;

  std::vector<int> findOthers(const py::list& values) const {
    std::vector<int> positions;
    for (const auto& [position, expected] : strides) {
      const py::object value = values[position];
      if (THPVariable_Check(value.ptr()) && THPVariable_Unpack(value.ptr()).strides() != expected)
        positions.push_back(position);
    }
    return positions;
  }
};

void bindOverlaps(py::module_& module) {
  module.def("find_overlaps", findOverlaps);
  module.def("find_misaligned", findMisaligned);
  py::class_<ExpectedStrides>(module, "ExpectedStrides", py::module_local())
      .def(py::init<std::map<int, std::vector<int64_t>>>())
      .def("find_others", &ExpectedStrides::findOthers);
}

const Bindings kBindings(bindOverlaps);

}  // namespace
}  // namespace fuser
