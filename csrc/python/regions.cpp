// The region finder, for the graphs that torch_fuser/_fx/regions.py describes.
#include "program/regions.h"

#include <map>

#include "ir/ops.h"
#include "program/op_table.h"
#include "python/bindings.h"

namespace fuser {
namespace {

template <class T>
T field(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

Operand toOperand(py::handle object) {
  if (object.is_none()) return {};
  if (py::isinstance<py::bool_>(object)) return {object.cast<bool>()};
  if (py::isinstance<py::int_>(object)) return {object.cast<int64_t>()};
  if (py::isinstance<py::float_>(object)) return {object.cast<double>()};
  if (py::isinstance<py::str>(object)) return {object.cast<std::string>()};
  if (py::isinstance<py::tuple>(object)) {
    const auto [tag, content] = object.cast<std::pair<std::string, py::object>>();
    if (tag == "value") return {Operand::Value{content.cast<int>()}};
    return {findDType(content.cast<std::string>()).value()};
  }
  Operand::List items;
  for (const py::handle item : object) items.push_back(toOperand(item));
  return {std::move(items)};
}

OpGraph::Value toValue(py::handle object) {
  static const std::map<std::string, ValueKind> kKinds = {{"tensor", ValueKind::Tensor},
                                                          {"int", ValueKind::Int},
                                                          {"float", ValueKind::Float},
                                                          {"bool", ValueKind::Bool}};
  using Name = std::optional<std::string>;
  OpGraph::Value value;
  if (const auto kind = field<Name>(object, "kind")) value.kind = kKinds.at(*kind);
  if (const auto dtype = field<Name>(object, "dtype")) value.dtype = findDType(*dtype);
  value.order = field<std::optional<std::vector<int>>>(object, "order");
  value.dynamic = field<bool>(object, "dynamic");
  value.dynamicAxes = field<std::vector<int>>(object, "dynamic_axes");
  return value;
}

OpGraph::Node toNode(py::handle object) {
  OpGraph::Node node;
  node.op = field<std::string>(object, "op");
  for (const py::handle operand : object.attr("operands")) {
    node.operands.push_back(toOperand(operand));
  }
  for (const py::handle keyword : object.attr("keywords")) {
    const auto [name, operand] = keyword.cast<std::pair<std::string, py::object>>();
    node.keywords.emplace_back(name, toOperand(operand));
  }
  node.results = field<std::vector<int>>(object, "results");
  node.device = field<std::string>(object, "device");
  node.refusal = field<std::string>(object, "refusal");
  node.barrier = field<bool>(object, "barrier");
  node.aliases = field<bool>(object, "aliases");
  node.cheap = field<bool>(object, "cheap");
  node.rounded = field<bool>(object, "rounded");
  node.leads = field<bool>(object, "leads");
  node.startsSpan = field<bool>(object, "starts_span");
  return node;
}

py::tuple findRegionsOf(const py::list& values, const py::list& nodes, std::vector<int> outputs,
                        bool eagerRounding) {
  OpGraph graph{.outputs = std::move(outputs), .eagerRounding = eagerRounding};
  for (const py::handle value : values) graph.values.push_back(toValue(value));
  for (const py::handle node : nodes) graph.nodes.push_back(toNode(node));
  const Partition partition = findRegions(graph);
  py::list regions, steps, unfused;
  for (const Region& region : partition.regions) {
    regions.append(py::make_tuple(region.program, region.written, region.tensors, region.scalars,
                                  region.outputs, region.nodes));
  }
  for (const auto& step : partition.steps) steps.append(py::make_tuple(step.node, step.region));
  for (const auto& op : partition.unfused) unfused.append(py::make_tuple(op.node, op.reason));
  return py::make_tuple(regions, steps, unfused);
}

const char* roleName(OpRole role) {
  switch (role) {
    case OpRole::View:
      return "view";
    case OpRole::MaybeView:
      return "maybe_view";
    case OpRole::Cast:
      return "cast";
    case OpRole::Factory:
      return "factory";
    case OpRole::Scalar:
      return "scalar";
    case OpRole::Compute:
      break;
  }
  return "compute";
}

// {"aten.sum.default": {"family": "reduction", "role": "compute", "reduces": True, ...}, ...}
py::dict opTraits() {
  using namespace pybind11::literals;
  py::dict traits;
  for (const auto& [name, op] : OpTable::instance().all()) {
    traits[name.c_str()] = py::dict("family"_a = op.family, "role"_a = roleName(op.role),
                                    "reduces"_a = op.reduces, "takes_float8"_a = op.takesFloat8);
  }
  return traits;
}

// Each with the dtype that it is computed in: {"bfloat16": "float32", ...}
std::map<std::string, std::string> supportedDTypes() {
  std::map<std::string, std::string> names;
  for (const DTypeInfo& row : allDTypes()) names.emplace(row.name, info(row.compute).name);
  return names;
}

void bindRegions(py::module_& module) {
  module.def("find_regions", findRegionsOf);
  module.def("supported_ops", supportedOps);
  module.def("op_traits", opTraits);
  module.def("supported_dtypes", supportedDTypes);
  module.attr("LONGEST_SORT") = kLongestSort;
  module.attr("MOST_SELECTED") = kMostSelected;
}

const Bindings kBindings(bindRegions);

}  // namespace
}  // namespace fuser
