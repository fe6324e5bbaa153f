// Running a plan. All that depends on sizes is worked out once, so a call only allocates and
// launches.
#include <climits>
#include <map>

#include "runtime/plan.h"
#include "support/containers.h"
#include "support/error.h"
#include "support/options.h"

namespace fuser {
namespace {

constexpr int64_t kWorkspaceAlignment = 256;

class Bound final : public BoundPlan {
 public:
  Bound(std::shared_ptr<const Plan> plan, const std::vector<int64_t>& values)
      : plan_(std::move(plan)) {
    const auto valueOf = [&](const Expr& expr) { return evaluate(expr, plan_->sizes, values); };
    const auto valuesOf = [&](const std::vector<Expr>& exprs) {
      std::vector<int64_t> result(exprs.size());
      std::ranges::transform(exprs, result.begin(), valueOf);
      return result;
    };
    for (const Buffer& buffer : plan_->buffers) {
      buffers_.push_back({.bytes = valueOf(buffer.span()) * byteSize(buffer.type)});
      if (buffer.role != Buffer::Role::Output) continue;
      buffers_.back().sizes = valuesOf(buffer.sizes);
      buffers_.back().strides = valuesOf(buffer.strides);
    }
    for (const PlannedKernel& kernel : plan_->kernels) {
      launches_.push_back({valueOf(kernel.blocksX), valueOf(kernel.blocksY), valuesOf(kernel.sizes),
                           valueOf(kernel.bytesMoved)});
      for (const MatmulOperand& operand : kernel.matrices) {
        launches_.back().matrices.push_back(
            {operand.buffer,
             2 * valueOf(operand.offset),
             {nullptr, valueOf(operand.lines), valueOf(operand.length),
              2 * valueOf(operand.stride)}});
      }
    }
    for (const auto& [result, input] : plan_->reusable)
      buffers_[result].reusable = plan_->buffers[input].position;
    layOutWorkspace();
  }

  void run(const Call& call, Allocator& allocator) const override {
    // Kept from call to call, so that a warm one allocates nothing of its own.
    thread_local std::vector<char*> pointers;
    thread_local std::vector<uint64_t> slots;
    thread_local std::vector<Matrix> matrices;
    char* workspace =
        workspaceBytes_ > 0 ? static_cast<char*>(allocator.workspace(workspaceBytes_)) : nullptr;
    pointers.resize(buffers_.size());
    for (int i = 0; i < count(buffers_); ++i) {
      const Buffer& buffer = plan_->buffers[i];
      const BoundBuffer& bound = buffers_[i];
      void* data = nullptr;
      if (buffer.role == Buffer::Role::Input) {
        data = call.tensors[buffer.position].data;
      } else if (buffer.role == Buffer::Role::Temporary) {
        data = workspace + bound.offset;
      } else if (bound.reusable >= 0) {
        data = allocator.resultOver(bound.reusable, buffer.type.dtype, bound.sizes, bound.strides);
      } else {
        data = allocator.result(buffer.type.dtype, bound.sizes, bound.strides);
      }
      pointers[i] = static_cast<char*>(data);
    }
    const bool emulated = call.target->kind == Target::Kind::Emulator;
    for (int k = 0; k < count(launches_); ++k) {
      const PlannedKernel& kernel = plan_->kernels[k];
      const BoundLaunch& bound = launches_[k];
      slots.clear();
      for (const int buffer : kernel.buffers)
        slots.push_back(reinterpret_cast<uintptr_t>(pointers[buffer]));
      appendAll(slots, bound.sizes);
      for (const int argument : kernel.arguments)
        slots.push_back(slotOf(plan_->arguments[argument].read(call)));
      matrices.clear();
      for (const auto& [buffer, offsetBytes, shape] : bound.matrices)
        matrices.emplace_back(shape).data = pointers[buffer] + offsetBytes;
      const Launch launch{bound.blocksX, bound.blocksY, slots, call.stream, {}, matrices};
      if (emulated) {
        emulate(k, launch, pointers);
      } else {
        kernel.kernel->launch(launch);
      }
    }
  }

  std::vector<KernelReport> report() const override {
    std::vector<KernelReport> reports;
    for (int k = 0; k < count(launches_); ++k) {
      const PlannedKernel& kernel = plan_->kernels[k];
      reports.push_back({kernel.source.name, kernel.scheduler, kernel.statements,
                         kernel.source.code, launches_[k].bytesMoved, kernel.kernel->registers(),
                         kernel.kernel->spillBytes(), kernel.cuts});
    }
    return reports;
  }

 private:
  struct BoundBuffer {
    int64_t bytes = 0;
    int64_t offset = 0;  // of a temporary, in the workspace
    std::vector<int64_t> sizes;
    std::vector<int64_t> strides;
    int reusable = -1;  // the position of a tensor
    int writers = 0;
    int firstWriter = INT_MAX;
    int lastUse = -1;
  };
  struct BoundMatrix {
    int buffer = 0;
    int64_t offsetBytes = 0;
    Matrix shape;
  };
  struct BoundLaunch {
    int64_t blocksX = 0;
    int64_t blocksY = 0;
    std::vector<int64_t> sizes;
    int64_t bytesMoved = 0;
    std::vector<BoundMatrix> matrices;
  };

  // A temporary takes the first gap that is free from its first kernel to its last.
  void layOutWorkspace() {
    for (int k = 0; k < count(launches_); ++k) {
      const PlannedKernel& kernel = plan_->kernels[k];
      for (int i = 0; i < count(kernel.buffers); ++i) {
        buffers_[kernel.buffers[i]].lastUse = k;
        if (kernel.writes[i] && buffers_[kernel.buffers[i]].writers++ == 0)
          buffers_[kernel.buffers[i]].firstWriter = k;
      }
    }
    std::map<int64_t, int> live;  // by offset
    std::vector<bool> placed(buffers_.size());
    for (int k = 0; k < count(launches_); ++k) {
      std::erase_if(live, [&](const auto& entry) { return buffers_[entry.second].lastUse < k; });
      for (const int index : plan_->kernels[k].buffers) {
        if (plan_->buffers[index].role != Buffer::Role::Temporary || placed[index]) continue;
        placed[index] = true;
        BoundBuffer& buffer = buffers_[index];
        for (const auto& [offset, other] : live) {
          if (buffer.offset + buffer.bytes <= offset) break;
          buffer.offset = roundUp(offset + buffers_[other].bytes, kWorkspaceAlignment);
        }
        live[buffer.offset] = index;
        workspaceBytes_ = std::max(workspaceBytes_, buffer.offset + buffer.bytes);
      }
    }
  }

  // Also checks that a kernel writes all of each buffer that is its alone, and reads none of it
  // first.
  void emulate(int k, Launch launch, const std::vector<char*>& pointers) const {
    const PlannedKernel& kernel = plan_->kernels[k];
    std::vector<MemoryRegion> regions;
    std::vector<const void*> fresh;
    for (int i = 0; i < count(kernel.buffers); ++i) {
      const int index = kernel.buffers[i];
      regions.push_back(
          {pointers[index], static_cast<size_t>(buffers_[index].bytes), kernel.writes[i],
           plan_->buffers[index].role == Buffer::Role::Input && buffers_[index].firstWriter > k});
      if (!kernel.writes[i] || buffers_[index].writers > 1 ||
          std::ranges::count(pointers, pointers[index]) > 1 ||
          plan_->buffers[index].role == Buffer::Role::Input)
        continue;
      trackUnwritten(regions.back().data, regions.back().bytes);
      fresh.push_back(regions.back().data);
    }
    launch.regions = regions;
    size_t unwritten = 0;
    try {
      kernel.kernel->launch(launch);
    } catch (...) {
      std::ranges::for_each(fresh, stopTracking);
      throw;
    }
    for (const void* data : fresh) unwritten += stopTracking(data);
    FUSER_ASSERT(unwritten == 0, kernel.source.name, " left ", unwritten,
                 " bytes of its results unwritten");
  }

  std::shared_ptr<const Plan> plan_;
  std::vector<BoundBuffer> buffers_;
  std::vector<BoundLaunch> launches_;
  int64_t workspaceBytes_ = 0;
};

}  // namespace

std::shared_ptr<const BoundPlan> bindPlan(std::shared_ptr<const Plan> plan,
                                          const std::vector<int64_t>& values) {
  return std::make_shared<Bound>(std::move(plan), values);
}

}  // namespace fuser
