// Eager's rules for the strides of a result. An order lists axes from the outermost in memory.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/sizes.h"

namespace fuser {

struct Strided {
  Shape shape;
  Shape strides;
};

// The order of a pointwise result: the first operand that tells two axes apart decides.
std::vector<int> pointwiseOrder(Sizes& sizes, const Shape& shape,
                                const std::vector<Strided>& operands);

// The order of "contiguous_format", "channels_last" or "channels_last_3d".
std::vector<int> formatOrder(const std::string& format, int rank);

// Channels last if the strides look like it, else row-major: Tensor::suggest_memory_format.
std::vector<int> suggestedOrder(Sizes& sizes, const Strided& tensor);

bool isDense(Sizes& sizes, const Strided& tensor, const std::vector<int>& order);

// The strides of a reshape that needs no copy.
std::optional<Shape> reshapedStrides(Sizes& sizes, const Strided& tensor, const Shape& shape);

}  // namespace fuser
