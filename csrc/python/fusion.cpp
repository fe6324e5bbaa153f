// What torch_fuser.Fusion is made of: the IR, the scheduling tools and one kernel's launch.
//
// Tensors and IDs belong to their fusion. torch_fuser/_fusion keeps that alive for as long as any
// of them is held, and checks that those of two fusions never meet.
#include "id_model/id_model.h"
#include "id_model/loop_promotion.h"
#include "ir/ops.h"
#include "python/bindings.h"
#include "runtime/plan.h"
#include "scheduler/tools/caching.h"
#include "scheduler/tools/inlining.h"
#include "scheduler/tools/loop_domains.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

using Integers = std::vector<int64_t>;
using Tensors = std::vector<Tensor*>;
template <class T>
using Borrowed = py::class_<T, std::unique_ptr<T, py::nodelete>>;

// The enumerator, up to `last`, that prints as `text`.
template <class Enum>
Enum parse(const char* noun, const std::string& text, Enum last) {
  std::vector<std::string> names;
  for (int i = 0; i <= static_cast<int>(last); ++i) names.push_back(toString(static_cast<Enum>(i)));
  FUSER_CHECK(contains(names, text), "'", text, "' is not a ", noun, ". Choose from ", join(names));
  return static_cast<Enum>(indexOf(names, text));
}

DType parseDType(const std::string& text) {
  return parse("supported dtype", text, allDTypes().back().dtype);
}

Shape toShape(const Integers& sizes) { return {sizes.begin(), sizes.end()}; }

std::string describe(const Tensor& tensor) {
  std::string text = toString(tensor);
  if (!tensor.extra.empty()) text += "\n    extra " + toString(tensor.extra);
  for (const Transform* transform : tensor.transforms) text += "\n    " + toString(*transform);
  return text;
}

// Hands out results that Python has allocated.
class GivenResults final : public Allocator {
 public:
  explicit GivenResults(const std::vector<void*>& results) : next_(results.begin()) {}

  void* result(DType, std::span<const int64_t>, std::span<const int64_t>) override {
    return *next_++;
  }
  void* workspace(size_t) override { throw InternalError("one kernel needs no workspace"); }

 private:
  std::vector<void*>::const_iterator next_;
};

struct HandKernel {
  std::shared_ptr<const BoundPlan> plan;
  const Target* target = nullptr;

  void run(const std::vector<void*>& inputs, const std::vector<void*>& results,
           void* stream) const {
    std::vector<TensorArgument> tensors(inputs.size());
    for (int i = 0; i < count(inputs); ++i) tensors[i].data = inputs[i];
    GivenResults allocator(results);
    plan->run({.tensors = tensors, .target = target, .stream = stream}, allocator);
  }
};

class HandFusion {
 public:
  Fusion& fusion() const { return *scheduled_.fusion; }

  Tensor* input(const std::string& dtype, const Integers& sizes, const Integers& strides,
                int alignment) {
    Tensor* tensor = fusion().addInput({.role = Buffer::Role::Input,
                                        .position = inputCount_,
                                        .type = parseDType(dtype),
                                        .sizes = toShape(sizes),
                                        .strides = toShape(strides),
                                        .alignment = alignment});
    ++inputCount_;
    scheduled_.buffers.push_back(count(scheduled_.buffers));
    return tensor;
  }

  // A copy is what is stored, so the value may be an input or a reduction, and may be read again.
  Tensor* output(Tensor* value) {
    Tensor* stored = copy(value);
    stored->memory = Memory::Global;
    fusion().addOutput(stored, {});
    if (!isEmpty(stored)) stored->layout = fusion().stores.back().layout;
    scheduled_.buffers.push_back(count(scheduled_.buffers));
    return stored;
  }

  PlannedKernel plan(const Target& target) const {
    return planKernel(scheduled_, "fuser_by_hand", target.device);
  }

  HandKernel compile(std::optional<int> gpu) const {
    const Target& target = gpu ? gpuTarget(*gpu) : emulatorTarget();
    auto whole = std::make_shared<Plan>();
    whole->buffers = fusion().buffers;
    PlannedKernel& kernel = whole->kernels.emplace_back(plan(target));
    const py::gil_scoped_release released;
    kernel.kernel = compileKernels({&kernel.source, 1}, target)[0];
    return {bindPlan(std::move(whole), {}), &target};
  }

 private:
  Sizes sizes_;
  ScheduledKernel scheduled_{.scheduler = "by hand", .fusion = std::make_unique<Fusion>(sizes_)};
  int inputCount_ = 0;
};

void* toPointer(uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

std::vector<void*> toPointers(const std::vector<uintptr_t>& addresses) {
  std::vector<void*> pointers(addresses.size());
  std::ranges::transform(addresses, pointers.begin(), toPointer);
  return pointers;
}

void bindIds(py::module_& module) {
  Borrowed<Id>(module, "Id")
      .def("name", [](const Id& id) { return name(id); })
      .def("text", [](const Id& id) { return toString(id); })
      .def("extent", [](const Id& id) { return id.extent.constant(); })
      .def("parallel", [](const Id& id) { return toString(id.parallel); })
      .def("parallelize", [](Id& id, const std::string& type) {
        id.parallel = parse("parallel type", type, Parallel::Unswitch);
      });
  py::class_<IdGraph>(module, "IdGraph")
      .def("copy", [](const IdGraph& graph) { return graph; })
      .def("text", [](const IdGraph& graph) { return toString(graph); })
      .def("groups", &IdGraph::groups, py::return_value_policy::reference)
      .def("transforms",
           [](const IdGraph& graph) {
             std::vector<std::tuple<std::string, Domain, Domain>> all;
             for (const Transform* t : graph.transforms()) {
               all.emplace_back(toString(static_cast<const TransformSpec&>(*t)), t->inputs,
                                t->outputs);
             }
             return all;
           })
      .def("map", &IdGraph::map)
      .def("mapped", &IdGraph::mapped);
}

void bindOps(Borrowed<Tensor>& tensor) {
  tensor.def("cast", [](Tensor* t, const std::string& dtype) { return cast(t, parseDType(dtype)); })
      .def("reduce",
           [](Tensor* t, const std::string& name, const std::vector<int>& axes) {
             const auto found = std::ranges::find(allReducers(), name, &ReducerInfo::name);
             FUSER_ASSERT(found != allReducers().end(), "there is no reducer ", name);
             return reduce(found->reducer, t, axes);
           })
      .def("copy", copy)
      .def("permute", permute)
      .def("unsqueeze", unsqueeze)
      .def("squeeze", squeeze)
      .def("flip", flip)
      .def("expand", [](Tensor* t, const Integers& shape) { return expand(t, toShape(shape)); })
      .def("reshape", [](Tensor* t, const Integers& shape) { return reshape(t, toShape(shape)); })
      .def("slice", [](Tensor* t, int axis, int64_t start, int64_t length,
                       int64_t step) { return slice(t, axis, start, length, step); })
      .def("pad", [](Tensor* t, int axis, int64_t before, int64_t after,
                     Number value) { return pad(t, axis, before, after, value); })
      .def("repeat", [](Tensor* t, int axis, int64_t times, bool interleaved) {
        return repeat(t, axis, times, interleaved ? Repeat::Interleave : Repeat::Tile);
      });
}

void bindScheduling(Borrowed<Tensor>& tensor) {
  tensor
      .def("split", [](Tensor& t, int axis, int64_t factor,
                       bool outer) { outer ? t.splitOuter(axis, factor) : t.split(axis, factor); })
      .def("merge", &Tensor::merge)
      .def("reorder", &Tensor::reorder)
      .def("swizzle", [](Tensor& t, int x,
                         int y) { t.swizzle(x, y, {.kind = TransformKind::Swizzle, .factor = 1}); })
      .def("swizzle2d",
           [](Tensor& t, int x, int y) {
             t.swizzle(x, y, {.kind = TransformKind::Swizzle2D, .movesData = false});
           })
      .def("cache",
           [](Tensor& t, bool shared) {
             return cacheAfter(t, shared ? Memory::Shared : Memory::Local);
           })
      .def("add_extra_id", &Tensor::addExtraId)
      .def("set_loop_domain", &Tensor::setLoopDomain)
      .def("inline_at", inlineAt);
}

void bindTensors(py::module_& module) {
  Borrowed<Tensor> tensor(module, "IrTensor");
  tensor.def("name", &Tensor::name)
      .def("text", describe)
      .def("dtype", [](const Tensor& t) { return toString(t.type); })
      .def("shape",
           [](const Tensor& t) {
             Integers sizes;
             for (const Expr& extent : t.shape()) sizes.push_back(extent.constant());
             return sizes;
           })
      .def("has_loops", &Tensor::hasLoops)
      .def("domains", [](const Tensor& t) { return std::vector{t.root, t.logical, t.loop}; })
      .def("inline_position", [](const Tensor& t) { return t.inlinePosition; });
  bindOps(tensor);
  bindScheduling(tensor);
}

void bindFusion(py::module_& module) {
  bindIds(module);
  bindTensors(module);
  py::class_<HandKernel>(module, "HandKernel")
      .def("run", [](const HandKernel& kernel, const std::vector<uintptr_t>& inputs,
                     const std::vector<uintptr_t>& results, uintptr_t stream) {
        const py::gil_scoped_release released;
        kernel.run(toPointers(inputs), toPointers(results), toPointer(stream));
      });
  py::class_<HandFusion>(module, "HandFusion")
      .def(py::init())
      .def("input", &HandFusion::input)
      .def("output", &HandFusion::output)
      .def("constant",
           [](HandFusion& f, Number value, const std::string& dtype) {
             return constant(f.fusion(), value, parseDType(dtype));
           })
      .def_static("math",
                  [](const std::string& function, const Tensors& operands) {
                    const MathInfo* found = findMath(function);
                    FUSER_ASSERT(found != nullptr, "there is no function ", function);
                    return math(found->math, operands);
                  })
      .def_static("cat", cat)
      .def_static("schedule_like",
                  [](const Tensors& tensors, const Domain& reference, bool loopDomainOnly,
                     const IdGraph* graph) {
                    const auto start = loopDomainOnly ? StartFrom::LoopDomain : StartFrom::Logical;
                    scheduleLoopDomainsLike(tensors, reference, start, graph);
                  })
      .def("tensors", [](HandFusion& f) { return f.fusion().sorted(); })
      .def("inline_most", [](HandFusion& f) { inlineMost(f.fusion()); })
      .def("graph",
           [](HandFusion& f, const std::string& kind) {
             return buildGraph(f.fusion(), parse("kind of graph", kind, Mapping::Loop));
           })
      .def("text", [](HandFusion& f) { return toString(f.fusion()); })
      .def("promotion", [](HandFusion& f) { return toString(LoopPromotion(f.fusion())); })
      .def("source", [](HandFusion& f) { return f.plan(emulatorTarget()).source.code; })
      .def("compile", &HandFusion::compile);
}

const Bindings kBindings(bindFusion);

}  // namespace
}  // namespace fuser
