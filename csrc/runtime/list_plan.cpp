// Filling in the tables of a list's kernels, and launching them.
#include "runtime/list_plan.h"

#include "runtime/list_kernels.h"
#include "support/containers.h"

namespace fuser {
namespace {

// In the workspace, each item has an array of partial results for each reduction, in that order.
constexpr int64_t kPartialBytes = 8;  // room for any dtype

int64_t chunksOf(const ListItem& item) { return ceilDiv(item.length, kListChunk); }

int64_t bytesOf(const ListKernels& compiled, const ListKernel::Operand& operand,
                const ListItem& item) {
  if (operand.column >= count(compiled.columns)) return operand.elementBytes * chunksOf(item);
  const bool isVector = compiled.columns[operand.column].kind == ListColumn::Kind::Vector;
  return operand.elementBytes * (isVector ? item.length : 1);
}

// Calls `visit` with the items of each launch, which are about equally many.
template <class Visit>
void forEachLaunch(const ListKernel& kernel, std::span<const ListItem> items, const Visit& visit) {
  for (int64_t left = ceilDiv(count(items), kernel.capacity); left > 0; --left) {
    const int64_t taken = ceilDiv(count(items), left);
    visit(items.first(taken));
    items = items.subspan(taken);
  }
}

// `partials` is where those of the first item lie, and moves past those of the last.
void launch(const ListKernels& compiled, const ListKernel& kernel, std::span<const ListItem> items,
            char*& partials, void* stream, bool isEmulated) {
  thread_local std::vector<uint64_t> slots;
  std::vector<MemoryRegion> regions;
  const auto pass = [&](const ListKernel::Operand& operand, const ListItem& item) {
    const int reduction = operand.column - count(compiled.columns);
    slots.push_back(reduction < 0 ? item.slots[operand.column]
                                  : reinterpret_cast<uintptr_t>(
                                        partials + reduction * chunksOf(item) * kPartialBytes));
    if (!isEmulated || operand.elementBytes == 0) return;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto* data = reinterpret_cast<const void*>(slots.back());
    regions.push_back(
        {data, static_cast<size_t>(bytesOf(compiled, operand, item)), operand.isWritten});
  };
  slots.assign(1, items.size());
  int64_t blocks = 0;
  for (const ListItem& item : items) {
    slots.push_back(static_cast<uint64_t>(item.length) << 32U | static_cast<uint64_t>(blocks));
    for (const ListKernel::Operand& operand : kernel.operands) {
      if (!operand.isShared) pass(operand, item);
    }
    blocks += kernel.takesChunks ? chunksOf(item) : 1;
    partials += compiled.reductions * chunksOf(item) * kPartialBytes;
  }
  slots.resize(1 + kernel.capacity * kernel.itemSlots);
  for (const ListKernel::Operand& operand : kernel.operands) {
    if (operand.isShared) pass(operand, items[0]);
  }
  kernel.kernel->launch({blocks, 1, slots, stream, regions});
}

}  // namespace

ListPlan::ListPlan(const Program& program, std::span<const ListColumn> inputs, bool isAligned,
                   const Target& target)
    : inputCount_(count(inputs)),
      isEmulated_(target.kind == Target::Kind::Emulator),
      compiled_(
          std::make_unique<ListKernels>(compileListKernels(program, inputs, isAligned, target))) {}

ListPlan::~ListPlan() = default;

std::span<const ListColumn> ListPlan::results() const {
  return std::span(compiled_->columns).subspan(inputCount_);
}

size_t ListPlan::workspaceBytes(std::span<const ListItem> items) const {
  int64_t chunks = 0;
  for (const ListItem& item : items) chunks += chunksOf(item);
  return chunks * compiled_->reductions * kPartialBytes;
}

void ListPlan::run(std::span<const ListItem> items, void* workspace, void* stream) const {
  for (const ListKernel& kernel : compiled_->kernels) {
    char* partials = static_cast<char*>(workspace);
    forEachLaunch(kernel, items, [&](std::span<const ListItem> some) {
      launch(*compiled_, kernel, some, partials, stream, isEmulated_);
    });
  }
}

std::vector<KernelReport> ListPlan::report(std::span<const ListItem> items) const {
  std::vector<KernelReport> reports;
  for (const ListKernel& kernel : compiled_->kernels) {
    forEachLaunch(kernel, items, [&](std::span<const ListItem> some) {
      KernelReport report{.name = kernel.source.name,
                          .scheduler = "list",
                          .statements = kernel.statements,
                          .source = kernel.source.code,
                          .registers = kernel.kernel->registers(),
                          .spillBytes = kernel.kernel->spillBytes()};
      for (const ListKernel::Operand& operand : kernel.operands) {
        for (const ListItem& item : operand.isShared ? some.first(1) : some)
          report.bytesMoved += operand.accesses() * bytesOf(*compiled_, operand, item);
      }
      if (some.data() != items.data()) {
        report.cuts = {"the list has more tensors than the parameters of one launch hold"};
      } else if (!reports.empty()) {
        report.cuts = {"a single element is stored only when all chunks of its item are done"};
      }
      reports.push_back(std::move(report));
    });
  }
  return reports;
}

}  // namespace fuser
