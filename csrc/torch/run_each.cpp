#include "torch/run_each.h"

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/stack.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <array>
#include <bit>
#include <numeric>

#include "runtime/list_plan.h"
#include "runtime/overlap.h"
#include "runtime/signature.h"
#include "support/containers.h"
#include "support/error.h"
#include "support/options.h"
#include "torch/dtypes.h"
#include "torch/run.h"
#include "torch/tensors.h"
#include "torch/warning.h"

namespace fuser {
namespace {

using Kind = ListColumn::Kind;
using Scalars = c10::ArrayRef<at::Scalar>;

constexpr std::string_view kOp = "fuser::_run_each";

template <class T>
c10::ArrayRef<T> shareOf(c10::ArrayRef<T> all, int64_t item, int64_t items) {
  TORCH_CHECK(items > 0 && all.size() % items == 0, kOp, ": ", all.size(),
              " operands cannot be divided among ", items, " items");
  return all.slice(item * (all.size() / items), all.size() / items);
}

bool haveSameLayout(const at::Tensor& a, const at::Tensor& b) {
  if (a.sizes() != b.sizes()) return false;
  for (int64_t axis = 0; axis < a.dim(); ++axis) {
    if (a.size(axis) > 1 && a.stride(axis) != b.stride(axis)) return false;
  }
  return true;
}

// A call, as a table with a row for each item. Throws Unsupported where one plan cannot take it.
class ListCall {
 public:
  ListCall(std::string_view text, at::TensorList written, at::TensorList tensors, Scalars scalars,
           int64_t items)
      : text_(text),
        written_(written),
        tensors_(tensors),
        scalars_(scalars),
        items_(items),
        cached_(item(0).cached),
        program_(*cached_->program) {}

  ProgramCall item(int64_t index) const {
    return {kOp, text_, shareOf(written_, index, items_), shareOf(tensors_, index, items_),
            shareOf(scalars_, index, items_)};
  }
  CachedProgram& cached() const { return *cached_; }

  // Finds the device, the columns and the rows. It touches no tensor's memory.
  void describe() {
    for (int i = 0; i < count(program_.tensors); ++i) {
      if (device_.is_cpu()) device_ = tensorAt(0, i).device();
    }
    for (const std::string& name : cached_->devices) {
      FUSER_SUPPORTED(device_.is_meta() || c10::Device(name) == device_, "it names another device");
    }
    for (int i = 0; i < count(program_.tensors); ++i) columns_.push_back(tensorColumn(i));
    for (int i = 0; i < count(program_.scalars); ++i) {
      FUSER_SUPPORTED(program_.scalars[i].kind == ValueKind::Float, "a scalar is not a float");
      bool isShared = true;
      for (int64_t row = 1; row < items_; ++row) isShared &= numberAt(row, i) == numberAt(0, i);
      columns_.push_back({Kind::Number, DType::Double, isShared});
    }
    for (int64_t row = 0; row < items_; ++row) rows_.push_back(describeRow(row));
  }
  c10::Device device() const { return device_; }

  void plan(const Target& target) {
    for (const Row& row : rows_) {
      std::shared_ptr<const ListPlan>& plan = plans_[row.isAligned ? 1 : 0];
      if (!plan) plan = findPlan(row.isAligned, target);
    }
  }

  void requireDistinctMemory() const {
    std::vector<TensorArgument> all;
    for (const at::TensorList list : {written_, tensors_}) {
      for (const at::Tensor& tensor : list) {
        all.push_back({.dtype = *toDType(tensor.scalar_type()),
                       .sizes = {tensor.sizes().data(), tensor.sizes().size()},
                       .strides = {tensor.strides().data(), tensor.strides().size()},
                       .data = const_cast<void*>(tensor.const_data_ptr())});
      }
    }
    std::vector<int> written(written_.size());
    std::iota(written.begin(), written.end(), 0);
    requireNoOverlap(all, written);
  }

  std::vector<at::Tensor> run(const c10::List<bool>& stacked) const {
    const bool onGpu = device_.is_cuda();
    c10::Allocator* allocator =
        onGpu ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator();
    const size_t width = columns_.size() + program_.outputs.size();
    std::vector<uint64_t> slots(items_ * width);
    for (int64_t row = 0; row < items_; ++row) {
      for (int i = 0; i < count(columns_); ++i) slots[row * width + i] = slotAt(row, i);
    }
    std::vector<at::Tensor> results = allocateResults(stacked, allocator, slots);
    void* stream =
        onGpu ? c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device_).native_handle()
              : nullptr;
    forEachPlan(slots, [&](const ListPlan& plan, const std::vector<ListItem>& items) {
      const c10::DataPtr workspace = allocator->allocate(plan.workspaceBytes(items));
      plan.run(items, workspace.get(), stream);
    });
    return results;
  }

  std::vector<KernelReport> report() const {
    std::vector<KernelReport> reports;
    forEachPlan({}, [&](const ListPlan& plan, const std::vector<ListItem>& items) {
      appendAll(reports, plan.report(items));
    });
    return reports;
  }

 private:
  struct Row {
    const at::Tensor* vector = nullptr;  // any one
    bool isAligned = true;
  };

  const at::Tensor& tensorAt(int64_t row, int column) const {
    const int written = program_.writtenCount;
    return column < written
               ? written_[row * written + column]
               : tensors_[row * (count(program_.tensors) - written) + column - written];
  }

  uint64_t numberAt(int64_t row, int column) const {
    return std::bit_cast<uint64_t>(scalars_[row * program_.scalars.size() + column].toDouble());
  }

  uint64_t slotAt(int64_t row, int column) const {
    const auto [kind, dtype, isShared] = columns_[column];
    if (kind == Kind::Number) return numberAt(row, column - count(program_.tensors));
    const at::Tensor& tensor = tensorAt(row, column);
    if (kind == Kind::HostElement) return slotOf(readElement(dtype, tensor.const_data_ptr()));
    return reinterpret_cast<uintptr_t>(column < program_.writtenCount ? tensor.mutable_data_ptr()
                                                                      : tensor.const_data_ptr());
  }

  ListColumn tensorColumn(int column) const {
    const at::Tensor& first = tensorAt(0, column);
    const bool isElement = first.dim() == 0;
    const bool isWritten = column < program_.writtenCount;
    bool isShared = isElement && !isWritten;
    for (int64_t row = 0; row < items_; ++row) {
      const at::Tensor& tensor = tensorAt(row, column);
      TORCH_CHECK(tensor.defined(), kOp, ": a tensor of item ", row, " is None");
      FUSER_SUPPORTED((isPlain(tensor) || tensor.is_meta()) && tensor.device() == first.device() &&
                          tensor.dtype() == first.dtype() && (tensor.dim() == 0) == isElement,
                      "the items differ");
      isShared &= tensor.is_same(first);
    }
    const std::optional<DType> dtype = toDType(first.scalar_type());
    const bool onHost = first.device() != device_;
    FUSER_SUPPORTED(dtype && (!onHost || (first.is_cpu() && isElement && !isWritten)),
                    "kernels cannot take a tensor");
    return {onHost      ? Kind::HostElement
            : isElement ? Kind::Element
                        : Kind::Vector,
            *dtype, isShared};
  }

  Row describeRow(int64_t index) const {
    Row row;
    for (int i = 0; i < count(program_.tensors); ++i) {
      const at::Tensor& tensor = tensorAt(index, i);
      const uintptr_t address = tensor.is_meta()
                                    ? tensor.storage_offset() * tensor.itemsize()
                                    : reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
      FUSER_SUPPORTED(address % tensor.itemsize() == 0, "a tensor is not aligned");
      if (columns_[i].kind != Kind::Vector) continue;
      if (row.vector == nullptr) row.vector = &tensor;
      FUSER_SUPPORTED(tensor.is_non_overlapping_and_dense() &&
                          haveSameLayout(tensor, *row.vector) && tensor.numel() > 0 &&
                          tensor.numel() <= kLongestListItem,
                      "the tensors of an item are not vectors of one length");
      row.isAligned &= address % kVectorBytes == 0;
    }
    return row;
  }

  std::shared_ptr<const ListPlan> findPlan(bool isAligned, const Target& target) const {
    CacheKey key = {reinterpret_cast<intptr_t>(&target), isAligned ? 1 : 0};
    for (const auto& [kind, dtype, isShared] : columns_) {
      appendAll(key, std::array{static_cast<int>(kind), static_cast<int>(dtype), isShared ? 1 : 0});
    }
    auto plan = cached_->listPlans.find(std::move(key), [&]() -> std::shared_ptr<const ListPlan> {
      try {
        return std::make_shared<ListPlan>(program_, columns_, isAligned, target);
      } catch (const Unsupported& error) {
        debugPrint("segments", [&] { return str("a list runs item by item: ", error.what()); });
        return nullptr;
      }
    });
    FUSER_SUPPORTED(plan, "the program has no kernel for a whole list");
    return plan;
  }

  std::vector<at::Tensor> allocateResults(const c10::List<bool>& stacked, c10::Allocator* allocator,
                                          std::vector<uint64_t>& slots) const {
    const c10::DispatchKeySet keys(device_.is_cuda() ? c10::DispatchKey::CUDA
                                                     : c10::DispatchKey::CPU);
    const std::span<const ListColumn> columns = (plans_[0] ? plans_[0] : plans_[1])->results();
    std::vector<at::Tensor> results;
    for (int i = 0; i < count(columns); ++i) {
      const auto add = [&](c10::IntArrayRef sizes, c10::IntArrayRef strides) {
        results.emplace_back(at::detail::empty_strided_generic(sizes, strides, allocator, keys,
                                                               toScalarType(columns[i].dtype)));
      };
      const bool isStacked = stacked[i];
      const bool isVector = columns[i].kind == Kind::Vector;
      TORCH_CHECK(!(isStacked && isVector), kOp, ": result ", i, " is stacked, but is not 0-dim");
      if (isStacked) add({items_}, {1});
      for (int64_t row = 0; row < items_; ++row) {
        if (isVector) add(rows_[row].vector->sizes(), rows_[row].vector->strides());
        if (!isVector && !isStacked) add({}, {});
        slots[row * (slots.size() / items_) + columns_.size() + i] =
            reinterpret_cast<uintptr_t>(results.back().mutable_data_ptr()) +
            (isStacked ? row * byteSize(columns[i].dtype) : 0);
      }
    }
    return results;
  }

  template <class Visit>
  void forEachPlan(std::span<const uint64_t> slots, const Visit& visit) const {
    for (const bool isAligned : {true, false}) {
      std::vector<ListItem> items;
      for (int64_t index = 0; index < items_; ++index) {
        const Row& row = rows_[index];
        if (row.isAligned != isAligned) continue;
        items.push_back({row.vector != nullptr ? row.vector->numel() : 1,
                         slots.data() + index * (slots.size() / items_)});
      }
      if (!items.empty()) visit(*plans_[isAligned ? 1 : 0], items);
    }
  }

  const std::string_view text_;
  const at::TensorList written_;
  const at::TensorList tensors_;
  const Scalars scalars_;
  const int64_t items_;
  const std::shared_ptr<CachedProgram> cached_;
  const Program& program_;
  c10::Device device_ = c10::kCPU;
  std::vector<ListColumn> columns_;
  std::vector<Row> rows_;
  std::array<std::shared_ptr<const ListPlan>, 2> plans_;  // without and with aligned vectors
};

// Whether the list's kernels can take the call.
bool prepare(ListCall& call) {
  try {
    call.describe();
    const c10::Device device = call.device();
    if (!runsKernels(device)) return false;
    call.requireDistinctMemory();
    call.plan(device.is_cuda() ? gpuTarget(device.index()) : emulatorTarget());
    return true;
  } catch (const Unsupported&) {
    return false;
  } catch (const SetupError&) {
    return false;  // the first item reports it
  } catch (const c10::Error&) {
    throw;
  } catch (const std::exception& error) {
    CachedProgram& cached = call.cached();
    TORCH_CHECK(!strictEnabled(), "torch_fuser failed on a list: ", error.what(), "\n",
                cached.text);
    ++stats().fallbacks;
    cached.hasFailedOnList = true;
    warn(str("torch_fuser failed on a list, so it runs item by item. The cause: ", error.what()));
    return false;
  }
}

std::vector<at::Tensor> runEach(std::string_view text, at::TensorList written,
                                at::TensorList tensors, Scalars scalars, int64_t items,
                                const c10::List<bool>& stacked) {
  ListCall call(text, written, tensors, scalars, items);
  const size_t outputs = call.cached().program->outputs.size();
  TORCH_CHECK(stacked.size() == outputs, kOp, ": the program has ", outputs,
              " results, but `stacked` has ", stacked.size(), " flags");
  if (!call.cached().hasFailedOnList && prepare(call)) {
    const c10::DeviceGuard guard(call.device());
    return call.run(stacked);
  }
  std::vector<std::vector<at::Tensor>> columns(outputs);
  for (int64_t item = 0; item < items; ++item) {
    const std::vector<at::Tensor> own = runProgram(call.item(item));
    for (size_t i = 0; i < outputs; ++i) columns[i].push_back(own[i]);
  }
  std::vector<at::Tensor> results;
  for (size_t i = 0; i < outputs; ++i)
    appendAll(results, stacked[i] ? std::vector{at::stack(columns[i])} : columns[i]);
  return results;
}

}  // namespace

std::vector<KernelReport> explainEach(std::string_view text, at::TensorList written,
                                      at::TensorList tensors, Scalars scalars, int64_t items,
                                      const Target& target) {
  try {
    ListCall call(text, written, tensors, scalars, items);
    call.describe();
    call.plan(target);
    return call.report();
  } catch (const Unsupported&) {
    std::vector<KernelReport> reports;
    for (int64_t item = 0; item < items; ++item) {
      appendAll(reports,
                explainCall(text, shareOf(written, item, items), shareOf(tensors, item, items),
                            shareOf(scalars, item, items), target));
    }
    return reports;
  }
}

TORCH_LIBRARY_FRAGMENT(fuser, library) {
  library.def(
      "_run_each(str program, Tensor(a!)[] written, Tensor[] tensors, Scalar[] scalars, *, "
      "int items, bool[] stacked) -> Tensor[]");
}

// Only the graph runner calls it, below autograd.
TORCH_LIBRARY_IMPL(fuser, CompositeExplicitAutograd, library) {
  library.impl("_run_each", TORCH_FN(runEach));
}

}  // namespace fuser
