// The overload of fuser::run that a fused TorchScript graph calls:
//
//   fuser::run.script(str program, Tensor[] tensors, Scalar[] scalars, int[] overwritten)
//
// It stands for ops that would have followed autocast, so it does too. `overwritten` lists the
// tensors that the graph may write to later. Backward may need what they held, so a call that needs
// gradients works on copies of those.
#pragma once

namespace fuser {

// Call it once.
void registerRegionOp();

}  // namespace fuser
