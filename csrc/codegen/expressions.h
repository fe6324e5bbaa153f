// The CUDA spelling of types, numbers and pointwise ops.
#pragma once

#include <string>
#include <vector>

#include "ir/combiner.h"

namespace fuser {

// As it lies in memory; the same, in a kernel of this fusion; and as it is in registers.
std::string storedType(Type type);
std::string storedType(Type type, const Fusion& fusion);
std::string valueType(Type type);

std::string literal(const Number& number, DType dtype);
// After its op: exp_7.
std::string variable(const Tensor& tensor);

// The value of a Math, a Cast, a BitCast or a Field.
std::string pointwise(const Tensor& tensor, const std::vector<std::string>& operands);
// That value, hidden from ptxas if it is of a kind that ptxas can get wrong.
std::string protect(const Tensor& tensor, const std::string& value);

// A reducer of that name, for states of that type.
std::string defineReducer(const std::string& name, const Combiner& combiner, Type state);
// The type of device/product.cuh or attention.cuh that computes the product.
std::string productType(const Tensor& product, int64_t sharedOffset);

}  // namespace fuser
