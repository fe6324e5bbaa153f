// The factories that make tensors. Each checks its operands and throws a UserError that names them.
//
// Nothing here promotes types. Axes count from 0. An axis of extent 1 is a broadcast. A factory
// that would change nothing returns its operand.
#pragma once

#include <vector>

#include "ir/fusion.h"

namespace fuser {

// ---- Sources

// A 0-dim constant. A 16-bit one is rounded.
Tensor* constant(Fusion& fusion, Number value, DType dtype);
Tensor* full(Fusion& fusion, const Shape& shape, Number value, DType dtype);
// The 0-dim value of the argument that Sizes::addArgument put at `position`.
Tensor* argument(Fusion& fusion, int position, DType dtype);
// An int64 tensor whose element at `indices` is `formula(indices)`.
Tensor* iota(Fusion& fusion, const Shape& shape,
             const std::function<Expr(const std::vector<Expr>& indices)>& formula);
// A size as a 0-dim int64 value.
Tensor* sizeValue(Fusion& fusion, const Expr& size);

// ---- Pointwise

// Operands broadcast as in PyTorch. None may be a 16-bit float: cast it to float32 first.
Tensor* math(Math function, std::vector<Tensor*> operands);
Tensor* cast(Tensor* tensor, DType dtype);
// A cast to a 16-bit float that rounds only if the value is stored or insistOnRounding is called.
// For any other dtype it is a cast.
Tensor* castOptionally(Tensor* tensor, DType dtype);
// Looks back through views and copies for the optional casts that gave this value, and makes them
// round for all their readers.
void insistOnRounding(Tensor* tensor);
// The same bytes as another dtype, which is not bool. It insists on rounding. If the widths differ,
// the last axis grows or shrinks as in Tensor.view, and a low byte comes before a high one.
Tensor* bitCast(Tensor* tensor, DType dtype);
// The int64 index itself. A kernel that finds it outside [0, extent) fails. One that cannot be so
// is not checked.
Tensor* checkIndex(Tensor* index, const Expr& extent);

// ---- Reductions. Reduced axes stay, with extent 1.

// Sum, Prod, Max and Min keep the type; on bool, Max is `any` and Min is `all`. The others yield a
// tuple. ArgMax and ArgMin count positions row-major over the reduced axes.
Tensor* reduce(Reducer reducer, Tensor* tensor, const std::vector<int>& axes);
Tensor* field(Tensor* tuple, int position);
// Over the last axis of two float32 tensors of one rank, which broadcast along the others. `op` has
// the contraction and its settings.
Tensor* contract(Op op, Tensor* a, Tensor* b);

// ---- Scans and sorts. Their axis must be longer than 1.

// Types are as for a reduction, but of equal elements ArgMax and ArgMin take the last, and give its
// position negated.
Tensor* scan(Reducer reducer, Tensor* tensor, int axis);
// The fields have one shape and one dtype. The result is a tuple of them.
Tensor* scan(std::shared_ptr<const Combiner> combiner, const std::vector<Tensor*>& fields,
             int axis);

// The longest axis that one block sorts, and how many can be taken from a longer one.
constexpr int64_t kLongestSort = 4096;
constexpr int64_t kMostSelected = 256;
// The least `wanted` of int32 or int64 keys, in ascending order.
Tensor* smallest(Tensor* keys, int axis, const Expr& wanted);
// An int32 or int64 that is ordered as the elements are, with -0 below 0. A NaN becomes the key of
// the positive quiet one, above infinity. `fromKey` gives the element back, in its compute type.
Tensor* toKey(Tensor* tensor);
Tensor* fromKey(Tensor* key, DType dtype);

// ---- Movement

Tensor* copy(Tensor* tensor);
// Axis i of the result is axis order[i].
Tensor* permute(Tensor* tensor, const std::vector<int>& order);
// `axes` are positions in the result.
Tensor* unsqueeze(Tensor* tensor, const std::vector<int>& axes);
Tensor* squeeze(Tensor* tensor, const std::vector<int>& axes);
// Adds leading axes as needed.
Tensor* expand(Tensor* tensor, const Shape& shape);
Tensor* reshape(Tensor* tensor, const Shape& shape);
// Elements start, start + step, ... All must exist. The step may be negative.
Tensor* slice(Tensor* tensor, int axis, const Expr& start, const Expr& length, int64_t step = 1);
Tensor* flip(Tensor* tensor, int axis);
// A negative width crops.
Tensor* pad(Tensor* tensor, int axis, const Expr& before, const Expr& after, Number value);
Tensor* cat(const std::vector<Tensor*>& tensors, int axis);

enum class Repeat : uint8_t { Tile, Interleave };  // a b a b, or a a b b
Tensor* repeat(Tensor* tensor, int axis, const Expr& times, Repeat how);

// How one axis of a gather's source is addressed: by an int64 tensor that broadcasts to the result
// and is within bounds (see checkIndex), or else by the result's own index along `axis`.
struct GatherAxis {
  Tensor* index = nullptr;
  int axis = -1;
};
// embedding(w[V, D], ids[B]) is gather(w, {B, D}, {{.index = ids as [B, 1]}, {.axis = 1}}).
Tensor* gather(Tensor* source, const Shape& shape, const std::vector<GatherAxis>& axes);

// `base`, with each element of `source` stored in the one at its indices. Those are given as for a
// gather from `base` that has the shape of `source`. The dtypes are equal, and suit the mode.
Tensor* scatter(Tensor* base, Tensor* source, const std::vector<GatherAxis>& axes, StoreMode mode);

bool isEmpty(const Tensor* tensor);

}  // namespace fuser
