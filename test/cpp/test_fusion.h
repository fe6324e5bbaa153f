// A fixture that builds a fusion, and counts what its kernels would execute.
#pragma once

#include <gtest/gtest.h>

#include <map>

#include "ir/ops.h"
#include "lowering/lower.h"
#include "passes/passes.h"
#include "runtime/kernel.h"
#include "segmenter/segmenter.h"

namespace fuser {

class TestFusion : public testing::Test {
 protected:
  struct Work {
    int kernels = 0;
    std::map<Math, int64_t> executed;
  };

  Tensor* input(const Shape& shape, DType dtype = DType::Float) {
    return fusion.addInput({.role = Buffer::Role::Input,
                            .position = static_cast<int>(fusion.buffers.size()),
                            .type = dtype,
                            .sizes = shape,
                            .strides = denseStrides(shape)});
  }
  void output(Tensor* tensor) { fusion.addOutput(tensor, {}); }
  static Tensor* sine(Tensor* tensor) { return math(Math::Sin, {tensor}); }
  static Tensor* cosine(Tensor* tensor) { return math(Math::Cos, {tensor}); }

  // Through the passes, the segmenter, the schedulers and lowering.
  Work run() {
    const Device& device = emulatorTarget().device;
    runPasses(fusion, device);
    Work work;
    for (const Segment& piece : segment(fusion, device)) {
      for (const ScheduledKernel& scheduled : piece.proposal.schedule(piece.flat)) {
        const KernelIr kernel = lower(*scheduled.fusion, device);
        int64_t threads = 1;
        for (const auto& [type, hardware] : kernel.hardware)
          threads *= hardware.launched.constant();
        tally(kernel.body, threads, work);
        ++work.kernels;
      }
    }
    return work;
  }

  Sizes sizes;
  Fusion fusion{sizes};

 private:
  static void tally(const std::vector<Statement>& body, int64_t times, Work& work) {
    for (const Statement& statement : body) {
      const bool loops = statement.kind == Statement::Kind::For;
      tally(statement.body, loops ? times * statement.extent.constant() : times, work);
      if (statement.kind != Statement::Kind::Assign) continue;
      const Op& op = statement.target.tensor->op;
      if (op.kind == OpKind::Math) work.executed[op.math] += times;
    }
  }
};

}  // namespace fuser
