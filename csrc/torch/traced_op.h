// The kernels of an op made by @torch_fuser.op. A call like an earlier one never enters Python.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "torch/graph_runner.h"

namespace fuser {

struct TracedOp {
  // Returns the graph for arguments of these sizes, strides, dtypes and values.
  std::function<std::shared_ptr<const GraphRunner>(const GraphRunner::Stack&)> trace;
  // Takes the calls that need gradients or are themselves being traced. May be empty.
  std::function<void(GraphRunner::Stack&)> differentiate;
};

// Implements fuser::`name`, which must be defined already, for as long as the result lives.
std::shared_ptr<void> implementTracedOp(const std::string& name, const TracedOp& op);

}  // namespace fuser
