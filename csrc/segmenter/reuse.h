// Results that may take the memory of an input, if the caller donates it.
#pragma once

#include <map>
#include <vector>

#include "segmenter/segmenter.h"

namespace fuser {

// Lets the other readers of a large input run before a kernel that could overwrite it.
void delayOverwriting(std::vector<Segment>& segments, const std::vector<Buffer>& buffers);

// Pairs each result that one store makes with an input of its size that the same kernel is the last
// to read, as the gradient of the logits is with the logits.
std::map<int, int> findReusable(const std::vector<Segment>& segments,
                                const std::vector<Buffer>& buffers);

}  // namespace fuser
