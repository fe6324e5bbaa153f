// Rewrites that let a region compute with sizes, instead of being cut where one is read.
#pragma once

#include "torch/script/facts.h"

namespace fuser {

// x.size()[i] becomes x.size(i), and a trace's arithmetic on sizes wrapped as 0-dim tensors becomes
// arithmetic on integers. The nodes that are replaced stay, unused.
void simplifySizes(jit::Graph& graph);

}  // namespace fuser
