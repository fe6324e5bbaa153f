#include "runtime/list_kernels.h"

#include "codegen/expressions.h"
#include "codegen/list_printer.h"
#include "flat/flatten.h"
#include "flat/passes.h"
#include "id_model/validator.h"
#include "ir/ops.h"
#include "lowering/lower.h"
#include "program/program.h"
#include "runtime/plan.h"
#include "scheduler/one_block.h"
#include "support/containers.h"
#include "support/error.h"
#include "support/options.h"

namespace fuser {
namespace {

using Kind = ListColumn::Kind;

constexpr int kParameterSlots = 4096 / 8;
constexpr int kFewestItems = 4;  // that a table must hold to be worth having

// Every load and store is of the element at hand, or of a single one.
void requireElementwise(const FlatFusion& flat, bool takesChunks) {
  FUSER_SUPPORTED(count(flat.axes) <= 1, "it does not keep to one axis");
  const auto isPlain = [&](const Expr& address, AxisSet axes) {
    return address == (axes == 0 ? Expr(0) : flat.axes[0]);
  };
  for (const FlatValue& value : flat.values) {
    const Op& op = value.op;
    const bool followsReduction = std::ranges::any_of(
        value.operands, [&](int operand) { return flat.values[operand].reduced != 0; });
    const bool needsWhole = followsReduction || op.kind == OpKind::Iota;
    FUSER_SUPPORTED(op.condition == 1 && value.ordered == 0 && !(takesChunks && needsWhole) &&
                        (op.kind != OpKind::Read || isPlain(op.expr, value.axes)),
                    "it is not elementwise");
  }
  for (const FlatStore& store : flat.stores) {
    FUSER_SUPPORTED(store.mode == StoreMode::Set && store.mask == 1 &&
                        isPlain(store.address, store.axes) &&
                        std::ranges::count(flat.stores, store.buffer, &FlatStore::buffer) == 1,
                    "its stores are not elementwise");
    FUSER_SUPPORTED(store.axes == 0 || flat.values[store.value].reduced == 0,
                    "a vector depends on a reduction");
  }
}

// Lowering puts a store only after what it needs, and zeroing a gradient needs nothing. So each
// stores `where(true, value, old)`, which costs no instruction.
void storeAfterLoading(FlatFusion& flat) {
  for (FlatStore& store : flat.stores) {
    const auto old = std::ranges::find(flat.values, store.buffer, &FlatValue::buffer);
    const auto load = static_cast<int>(old - flat.values.begin());
    if (old == flat.values.end() || flat.neededBy({&store, 1})[load]) continue;
    const Type type = old->type;
    flat.values.push_back({.op = {.kind = OpKind::Constant, .value = true}, .type = DType::Bool});
    flat.values.push_back({.op = {.kind = OpKind::Math, .math = Math::Where},
                           .type = type,
                           .operands = {count(flat.values) - 1, store.value, load},
                           .axes = store.axes});
    store.value = count(flat.values) - 1;
  }
}

// The program for what one block has: a chunk, or a whole item.
class BlockWork {
 public:
  BlockWork(const Program& program, std::span<const ListColumn> inputs, bool isAligned,
            bool takesChunks)
      : program_(program),
        takesChunks_(takesChunks),
        longest_(takesChunks ? kListChunk : kLongestListItem),
        length_(sizes_.addSymbol(longest_, 1, longest_)),
        columns_(inputs.begin(), inputs.end()) {
    translateFor(isAligned);
    divideReductions();
  }

  const std::vector<ListColumn>& columns() const { return columns_; }
  int reductions() const { return reductions_; }
  bool isEmpty() const { return fusion_.stores.empty(); }

  void lowerFor(const Device& device) {
    const auto bufferOf = [](const Tensor* tensor) {
      return tensor->op.kind == OpKind::Input ? std::optional(tensor->layout) : std::nullopt;
    };
    FlatFusion flat = flatten(fusion_, fusion_.stores, bufferOf, Budget::Unlimited);
    requireElementwise(flat, takesChunks_);
    if (optimizationEnabled("share_divisors")) shareDivisors(flat);
    storeAfterLoading(flat);
    for (const FlatValue& value : flat.values) appendUnique(read_, value.buffer);
    debugPrint("segments", [&] { return toString(flat); });
    scheduled_ = scheduleInOneBlock(flat, device);
    debugPrint("schedule", [&] { return toString(*scheduled_.fusion); });
    if (debugEnabled("validate")) validateGraphs(*scheduled_.fusion);
    const KernelIr lowered = lower(*scheduled_.fusion, device);
    threads_ = lowered.launched(Parallel::ThreadX);
    work_ = printDeviceFunction(lowered, kListWork);
    work_.headers.insert("list.cuh");
    requireNoGuards();
  }

  ListKernel print(int minimumBlocks) const {
    ListKernel kernel{.takesChunks = takesChunks_, .statements = statementsOf(*scheduled_.fusion)};
    ListKernelText text{.name = kernelName(program_, kernel.statements) + "_each",
                        .threads = threads_,
                        .minimumBlocks = minimumBlocks,
                        .chunk = takesChunks_ ? kListChunk : 0,
                        .length = length_};
    for (const int index : scheduled_.buffers) {
      const Buffer& buffer = fusion_.buffers[index];
      const int column = columnOfBuffer_[index];
      const bool isPartial = column >= count(columns_);
      const bool isShared = !isPartial && columns_[column].isShared;
      const bool isWritten = std::ranges::any_of(
          fusion_.stores, [&](const Store& store) { return store.layout.buffer == index; });
      const int64_t step = isPartial ? 1 : columns_[column].kind == Kind::Vector ? kListChunk : 0;
      kernel.operands.push_back(
          {column, byteSize(buffer.type), contains(read_, index), isWritten, isShared});
      text.buffers.push_back({str(isWritten ? "" : "const ", storedType(buffer.type, fusion_), '*'),
                              isShared, takesChunks_ ? step : 0});
    }
    for (const int position : work_.arguments) {
      const int column = columnOfArgument_[position];
      const DType dtype = columns_[column].dtype;
      const DType passed = isFloating(dtype)      ? DType::Double
                           : dtype == DType::Bool ? DType::Bool
                                                  : DType::Int64;
      kernel.operands.push_back({.column = column, .isShared = columns_[column].isShared});
      text.arguments.push_back({storedType(passed), columns_[column].isShared});
    }
    const auto shared =
        static_cast<int>(std::ranges::count(kernel.operands, true, &ListKernel::Operand::isShared));
    kernel.itemSlots = 1 + count(kernel.operands) - shared;
    text.capacity = kernel.capacity = (kParameterSlots - 1 - shared) / kernel.itemSlots;
    FUSER_SUPPORTED(kernel.capacity >= kFewestItems, "an item has too many tensors");
    kernel.source = {.name = text.name,
                     .code = printListKernel(work_, text),
                     .threadsX = threads_,
                     .headers = work_.headers,
                     .wideParameters = {{0, 1 + kernel.capacity * kernel.itemSlots}}};
    debugPrint("cuda", [&] { return kernel.source.code; });
    return kernel;
  }

 private:
  void translateFor(bool isAligned) {
    std::vector<Tensor*> tensors;
    std::vector<ScalarInput> scalars;
    for (int i = 0; i < count(columns_); ++i) {
      const auto [kind, dtype, isShared] = columns_[i];
      if (kind == Kind::HostElement || kind == Kind::Number) {
        Tensor* value = argument(fusion_, sizes_.addArgument(1.0), dtype);
        columnOfArgument_.push_back(i);
        kind == Kind::Number ? scalars.push_back(value) : tensors.push_back(value);
        continue;
      }
      const bool isVector = kind == Kind::Vector;
      tensors.push_back(
          fusion_.addInput({.role = Buffer::Role::Input,
                            .position = i,
                            .type = dtype,
                            .sizes = isVector ? Shape{length_} : Shape{},
                            .strides = isVector ? Shape{1} : Shape{},
                            .alignment = isVector && isAligned ? kVectorBytes : byteSize(dtype)}));
      columnOfBuffer_.push_back(i);
    }
    translate(program_, fusion_, tensors, scalars);
    while (columnOfBuffer_.size() < fusion_.buffers.size()) {
      Buffer& result = fusion_.buffers[columnOfBuffer_.size()];
      const bool isVector = result.sizes == Shape{length_};
      FUSER_SUPPORTED(isVector || result.sizes.empty(), "a result has another shape");
      if (!isVector) result.alignment = byteSize(result.type);  // it may be part of a stack
      columnOfBuffer_.push_back(count(columns_));
      columns_.push_back({isVector ? Kind::Vector : Kind::Element, result.type.dtype});
    }
  }

  // Keeps this kernel's share of the stores, and of each reduction.
  void divideReductions() {
    std::vector<Tensor*> reductions = fusion_.sorted();
    std::erase_if(reductions, [](const Tensor* each) { return each->op.kind != OpKind::Reduce; });
    std::erase_if(fusion_.stores, [&](const Store& store) {
      return (columns_[columnOfBuffer_[store.layout.buffer]].kind == Kind::Vector) != takesChunks_;
    });
    std::unordered_map<const Tensor*, Tensor*> finished;
    for (Tensor* reduction : reductions) {
      FUSER_SUPPORTED(
          reduction->type.tuple == Tuple::None && reduction->operands[0]->shape() == Shape{length_},
          "it has a reduction that cannot be made in chunks");
      Tensor* partials = fusion_.addInput({.type = reduction->type,
                                           .sizes = {takesChunks_ ? Expr(1) : chunks()},
                                           .strides = {1},
                                           .alignment = byteSize(reduction->type)});
      columnOfBuffer_.push_back(count(columns_) + reductions_++);
      fusion_.statement = reduction->statement;
      if (takesChunks_) {
        fusion_.stores.push_back({reduction, partials->layout});
      } else {
        finished[reduction] = reduce(reduction->op.reducer, partials, {0});
      }
    }
    replaceUses(fusion_, finished);
  }

  // The plan is never asked whether it holds, so it must hold for all. Each tensor asks whether its
  // extent is 1, to make the axis a broadcast. That changes nothing for elementwise work.
  void requireNoGuards() const {
    for (const Expr& guard : sizes_.guards()) {
      FUSER_SUPPORTED(guard == 1 - less(length_, 2) || guard == 1 - less(chunks(), 2),
                      "it depends on the length: ", guard);
    }
    FUSER_SUPPORTED(sizes_.pinnedArguments().empty(), "it depends on the value of a scalar");
  }

  Expr chunks() const { return ceilDiv(length_, kListChunk); }

  const Program& program_;
  const bool takesChunks_;
  const int64_t longest_;
  Sizes sizes_;
  const Expr length_;
  Fusion fusion_{sizes_};
  std::vector<ListColumn> columns_;
  std::vector<int> columnOfBuffer_;
  std::vector<int> columnOfArgument_;
  int reductions_ = 0;
  std::vector<int> read_;  // buffers
  ScheduledKernel scheduled_;
  PrintedKernel work_;
  int threads_ = 1;
};

}  // namespace

ListKernels compileListKernels(const Program& program, std::span<const ListColumn> inputs,
                               bool isAligned, const Target& target) {
  BlockWork ofChunks(program, inputs, isAligned, /*takesChunks=*/true);
  BlockWork ofItems(program, inputs, isAligned, /*takesChunks=*/false);
  ListKernels result{ofChunks.columns(), ofChunks.reductions()};
  FUSER_SUPPORTED(ofItems.reductions() == result.reductions, "its reductions depend on the length");
  std::vector<const BlockWork*> works;
  std::vector<KernelSource> sources;
  for (BlockWork* work : {&ofChunks, &ofItems}) {
    if (work->isEmpty()) continue;
    try {
      work->lowerFor(target.device);
    } catch (const Refusal& refusal) {
      throw Unsupported(refusal.what());
    }
    works.push_back(work);
    sources.push_back(result.kernels.emplace_back(work->print(/*minimumBlocks=*/0)).source);
  }
  const auto compiled = compileKernels(sources, target);
  for (int i = 0; i < count(works); ++i) {
    ListKernel& kernel = result.kernels[i];
    kernel.kernel = compiled[i];
    if (kernel.kernel->spillBytes() == 0) continue;
    kernel = works[i]->print(/*minimumBlocks=*/1);
    kernel.kernel = compileKernels({&kernel.source, 1}, target)[0];
  }
  return result;
}

}  // namespace fuser
