// Makes PyTorch's executor show the pass a graph that trains, whole.
//
// If its profile saw a tensor that requires grad, the executor cuts out the ops that it can
// differentiate symbolically, and runs passes on those pieces alone. A cast or a sum stays outside.
// fuser::run has its own derivative, so the profile is told that no tensor required grad. That is
// safe for NNC too, which guards what it fuses against tensors that do.
#pragma once

namespace fuser {

// From now on, while the pass is enabled. Call it once.
void showWholeGraphs();

}  // namespace fuser
