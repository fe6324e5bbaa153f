// Builds a GraphRunner from the steps that torch_fuser/_fx/runner.py lists, and ops that run them.
#include "torch/graph_runner.h"

#include <torch/csrc/jit/python/pybind_utils.h>

#include "python/bindings.h"
#include "support/containers.h"
#include "support/error.h"
#include "torch/donation.h"
#include "torch/traced_op.h"

namespace fuser {
namespace {

using Operand = GraphRunner::Operand;
using Stack = GraphRunner::Stack;

struct Slot {
  int number = 0;
};

// Whatever is not a tensor or a number travels as an opaque object.
c10::IValue fromPython(py::handle object) {
  PyObject* pointer = object.ptr();
  if (THPVariable_Check(pointer)) return THPVariable_Unpack(pointer);
  if (object.is_none()) return {};
  if (PyBool_Check(pointer)) return pointer == Py_True;
  if (PyLong_Check(pointer)) return object.cast<int64_t>();
  if (PyFloat_Check(pointer)) return object.cast<double>();
  return torch::jit::toIValue(object, c10::PyObjectType::get());
}

py::list toPython(Stack& values) {
  py::list objects;
  for (c10::IValue& value : values) objects.append(torch::jit::toPyObject(std::move(value)));
  return objects;
}

bool readsSlot(py::handle object) {
  if (!py::isinstance<py::list>(object)) return py::isinstance<Slot>(object);
  return std::any_of(object.begin(), object.end(), readsSlot);
}

c10::TypePtr withoutOptional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

// A schema gives each parameter two types: `real` is SymInt or ScalarType where `type` is int.
Operand typedOperand(py::handle object, const c10::TypePtr& type, const c10::TypePtr& real,
                     std::optional<int32_t> length = {}) {
  if (!readsSlot(object)) return {.constant = torch::jit::toIValue(object, real, length)};
  const c10::TypePtr inner = withoutOptional(type);
  if (py::isinstance<Slot>(object)) {
    FUSER_CHECK(inner->kind() != c10::TypeKind::ListType, "a value stands for a whole list");
    return {.slot = object.cast<Slot>().number, .expected = inner->kind()};
  }
  Operand list{.itemType = inner->expectRef<c10::ListType>().getElementType()};
  for (const py::handle item : object) {
    list.items.push_back(typedOperand(item, list.itemType, list.itemType));
  }
  return list;
}

std::vector<Operand> plainOperands(const py::list& objects) {
  std::vector<Operand> operands;
  for (const py::handle object : objects) {
    operands.push_back(py::isinstance<Slot>(object) ? Operand{.slot = object.cast<Slot>().number}
                                                    : Operand{.constant = fromPython(object)});
  }
  return operands;
}

using Results = std::vector<std::pair<int, std::optional<std::vector<int64_t>>>>;

GraphRunner::Step stepWith(const Results& results) {
  GraphRunner::Step step;
  for (const auto& [slot, order] : results) step.results.push_back({slot, order});
  return step;
}

GraphRunner::Step operatorStep(const std::string& name, const std::string& overload,
                               const py::list& args, const py::dict& kwargs, const Results& results,
                               bool isFixedView, const std::optional<std::vector<bool>>& donated) {
  const auto op = torch::jit::findOperatorFor({name, overload});
  FUSER_CHECK(op, "there is no operator ", name, ".", overload);
  const c10::FunctionSchema& schema = op->schema();
  const torch::jit::ToIValueAllowNumbersAsTensors numbersAsTensors(true);
  GraphRunner::Step step = stepWith(results);
  step.isFixedView = isFixedView;
  step.call = [operation = op->getOperation()](Stack& stack) mutable { operation(stack); };
  for (const c10::Argument& parameter : schema.arguments()) {
    const size_t position = step.operands.size();
    if (position < args.size() || kwargs.contains(parameter.name())) {
      const py::object given =
          position < args.size() ? py::object(args[position]) : kwargs[parameter.name().c_str()];
      step.operands.push_back(
          typedOperand(given, parameter.type(), parameter.real_type(), parameter.N()));
    } else {
      FUSER_CHECK(parameter.default_value(), name, " needs its operand ", parameter.name());
      step.operands.push_back({.constant = *parameter.default_value()});
    }
  }
  if (donated && contains(*donated, true)) {
    FUSER_CHECK(name == "fuser::run" || name == "fuser::run_", name, " takes no donation");
    const size_t tensors = step.operands[step.operands.size() - 2].items.size();
    FUSER_CHECK(donated->size() == tensors, name, " is given ", tensors,
                " tensors, but `donated` has ", donated->size(), " flags");
    step.call = donating(std::move(step.call), *donated);
  }
  step.returnsList =
      schema.returns().size() == 1 && schema.returns()[0].type()->kind() == c10::TypeKind::ListType;
  return step;
}

// The result can be copied and dropped without Python's lock, and after Python has shut down.
std::shared_ptr<PyObject> share(py::object object) {
  const auto drop = [](PyObject* pointer) {
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire gil;
    Py_DECREF(pointer);
  };
  return {object.release().ptr(), drop};
}

// `function` takes a list of the operands, and returns a sequence of results. By emptying the list,
// it can free an operand before it returns.
std::function<void(Stack&)> pythonCall(const py::object& function) {
  return [held = share(function)](Stack& stack) {
    const py::gil_scoped_acquire gil;
    const py::list operands = toPython(stack);
    stack.clear();
    const py::object returned = py::handle(held.get())(operands);
    for (const py::handle result : returned) stack.push_back(fromPython(result));
  };
}

GraphRunner::Step pythonStep(const py::function& function, const py::list& operands,
                             const Results& results) {
  GraphRunner::Step step = stepWith(results);
  step.operands = plainOperands(operands);
  step.call = pythonCall(function);
  step.callsPython = true;
  return step;
}

struct Registration {
  std::shared_ptr<void> library;
};

Registration implementOp(const std::string& name, const py::function& trace,
                         const py::object& differentiate) {
  TracedOp op;
  op.trace = [held = share(trace)](Stack arguments) {
    const py::gil_scoped_acquire gil;
    const py::object graph = py::handle(held.get())(*toPython(arguments));
    return graph.cast<std::shared_ptr<GraphRunner>>();
  };
  if (!differentiate.is_none()) op.differentiate = pythonCall(differentiate);
  return {implementTracedOp(name, op)};
}

// Empties `inputs`, so that the graph holds the last reference to each saved activation.
py::list run(const GraphRunner& runner, const py::list& inputs) {
  HANDLE_TH_ERRORS
  Stack values;
  values.reserve(inputs.size());
  for (const py::handle input : inputs) values.push_back(fromPython(input));
  inputs.attr("clear")();
  {
    std::optional<py::gil_scoped_release> released;
    if (!runner.onlyCallsPython()) released.emplace();
    values = runner.run(std::move(values));
  }
  return toPython(values);
  END_HANDLE_TH_ERRORS_PYBIND
}

void bindGraphRunner(py::module_& module) {
  py::class_<Slot>(module, "Slot", py::module_local())
      .def(py::init<int>())
      .def_readonly("number", &Slot::number);
  py::class_<GraphRunner::Step>(module, "Step", py::module_local())
      .def_static("of_operator", operatorStep, py::arg("name"), py::arg("overload"),
                  py::arg("args"), py::arg("kwargs"), py::arg("results"), py::arg("is_fixed_view"),
                  py::arg("donated") = py::none())
      .def_static("of_python", pythonStep);
  py::class_<GraphRunner, std::shared_ptr<GraphRunner>>(module, "GraphRunner", py::module_local())
      .def(py::init([](int inputs, std::vector<GraphRunner::Step> steps, const py::list& outputs) {
        return GraphRunner(inputs, std::move(steps), plainOperands(outputs));
      }))
      .def("run", run);
  py::class_<Registration>(module, "OpKernels", py::module_local()).def(py::init(&implementOp));
}

const Bindings kBindings(bindGraphRunner);

}  // namespace
}  // namespace fuser
