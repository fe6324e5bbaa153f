// What a tensor or a flat value computes. Each kind and each reducer has a row in op.cpp.
//
// A switch over OpKind has no `default:`, so a new kind fails to build until each has a case for
// it.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/expr.h"
#include "ir/math.h"
#include "ir/type.h"

namespace fuser {

enum class OpKind : uint8_t {
  Input,     // a tensor in global memory
  Constant,  // `value`
  Argument,  // the kernel argument at `position`
  Iota,      // `expr`, of the element's indices
  Math,
  Cast,
  BitCast,     // the bits that the operand has as a `source`, which is as wide as the result
  Field,       // the field of a tuple at `position`
  CheckIndex,  // the operand; the kernel fails if `condition` holds and it is not in [0, `expr`)
  Reduce,      // over the logical axes of kind Reduction, which consumers see as broadcasts
  // Each element is the reduction of those up to it along the axis at `position`, or with `reverse`
  // of those from it on. Elements where `condition` fails are left out. Unless `expr` is 0, one
  // more operand is a state, which is taken in before the element where `expr` holds.
  Scan,
  // Integers in ascending order along the axis at `position`, those where `condition` fails last.
  // If `value` is above 0, only that many are defined.
  Sort,
  // An int32 with the operand's byte in bits 0 to 7, and in bits 16 to 23 the byte that lies two
  // further in its registers, of the same four. Its other bits mean nothing.
  PairBytes,
  Collect,  // the element `expr` of the tile that a block's threads have summed in the operand
  Copy,
  Permute,
  Unsqueeze,
  Squeeze,
  Expand,
  Reshape,
  Slice,
  Pad,      // `value` outside the operand
  Cat,      // along the axis at `position`
  Gather,   // operand 0, with the other operands as its indices on the axes that `axes` omits
  Scatter,  // operand 0, after the stores of operand 1, which is a Write
  Read,     // operand 0 at the address `expr` where `condition` holds, else zero
  // Operand 0 goes to the address `expr` where `condition` holds, as `mode` says. In a Scatter it
  // goes to the element whose indices are the other operands.
  Write,
  Partials  // a Write of each block's partial result of a reduction, along a new last axis
};

// These combine with |.
enum OpTrait : uint16_t {
  kLeaf = 1,         // it is there without being computed
  kMoves = 2,        // it does no arithmetic
  kCopies = 4,       // each of its elements is one of operand 0
  kView = 8,         // which one depends on the indices alone, so strides may express it
  kRearranges = 16,  // and it has each of them exactly once
  kResizes = 32,     // it cuts or extends the axis at `position`
  kWrites = 64,      // it is a store with its own address
  kFlat = 128,       // the flat IR may hold it
  kOrdered = 256     // it keeps the axis at `position`, and needs all of it in one thread group
};

struct OpKindInfo {
  OpKind kind;
  std::string_view name;
  int traits = 0;
};

const OpKindInfo& info(OpKind kind);
inline bool has(OpKind kind, OpTrait trait) { return (info(kind).traits & trait) != 0; }
inline bool isView(OpKind kind) { return has(kind, kView); }

enum class Reducer : uint8_t { Sum, Prod, Max, Min, Moments, MaxSum, ArgMax, ArgMin };

struct ReducerInfo {
  Reducer reducer;
  std::string_view name;
  std::string_view deviceName;  // in codegen/device/reducers.cuh
  Tuple tuple = Tuple::None;
  std::optional<Math> combine;    // the same for two elements, if a pointwise function is
  std::optional<int64_t> ofNone;  // the result for an empty axis, if eager has one
  bool takesVectors = false;      // it does less work for each element if given several at once
};

const ReducerInfo& info(Reducer reducer);
std::span<const ReducerInfo> allReducers();

// All but Set are atomic. Max takes only integers.
enum class StoreMode : uint8_t { Set, Add, Mul, Max };
struct StoreModeInfo {
  StoreMode mode;
  std::string_view name;
  std::string_view deviceName;  // in codegen/device/memory.cuh or atomics.cuh
};
const StoreModeInfo& info(StoreMode mode);
// Whether a store of that mode can go to memory of that type, and whether in vectors.
bool canStore(StoreMode mode, Type type);
bool storesVectors(StoreMode mode, Type type);

// What a Reduce makes of two operands, `a` and `b`. It is computed at whatever index it is used.
enum class Contraction : uint8_t {
  None,
  Product,  // sum(a * b). Both hold values of the dtype `source`.
  Matmul,   // a Product that is large enough for the mainloop of device/matmul.cuh
  // sum(softmax(a) * b). If every `a` is -inf that is NaN, or 0 if `value` is true.
  SoftmaxMean
};

// How a block's threads share a tile of a product: see codegen/device/product.cuh.
struct ProductTile {
  // The last two are the products of attention, in attention.cuh. Its tokens are the queries.
  enum class Role : uint8_t { Weights, Scores, Softmax };
  Role role = Role::Weights;
  bool usesMma = false;
  int lanes = 0;  // of a warp, that lie along K. Its other lanes have other rows.
  int warps = 0;  // all along K
  int rows = 0;   // of the weight, in each thread
  int slots = 0;  // tokens in each thread
  int tokens = 0;
  int clusterBlocks = 1;  // that also lie along K
  int buffers = 1;        // for the sums, which the tiles of a block take in turn
  // What is done to the weights, two at a time in 16 bits, with each operand after the second.
  std::vector<Math> steps;
  // Instead, the sums are multiplied by one more operand, wherever the one after it is true.
  bool scalesSums = false;
  bool codesArePairs = false;  // each even int32 operand holds its odd neighbour's code too

  int threads() const { return 32 * warps; }
  int across() const { return 32 / lanes; }
  int tileRows() const { return across() * rows; }
  int sharedBytes() const {
    if (role != Role::Softmax) return buffers * warps * tokens * tileRows() * 4;
    // Each warp's sums and a share of each block's, with a maximum and a total beside them.
    const int ofBlocks = clusterBlocks > 1 ? tileRows() + 2 * clusterBlocks : 0;
    return (warps * (tileRows() + 2) + ofBlocks) * tokens * 4;
  }
};

struct Combiner;

// What is computed, apart from the operands. A kind uses only the fields that its comment names.
struct Op {
  OpKind kind = OpKind::Copy;
  Math math = Math::Add;
  Reducer reducer = Reducer::Sum;
  std::shared_ptr<const Combiner> combiner;  // of a Scan, in place of its reducer
  Contraction contraction = Contraction::None;
  // Of a Reduce that the product scheduler has laid out. It then spans the threads along K too, and
  // leaves out the elements where `condition` fails.
  std::shared_ptr<const ProductTile> tile;
  bool reverse = false;
  bool exclusive = false;  // of a Scan: each result leaves its own element out
  StoreMode mode = StoreMode::Set;
  DType source = DType::Float;
  Number value = false;
  int position = 0;
  // A Cast to 16 bits that is skipped unless its result is stored.
  bool optional = false;
  Expr expr;
  Expr condition = 1;
  // The symbols in `expr` and `condition`: one for each logical axis, and then one for each of the
  // last operands, whose value it stands for.
  std::vector<Expr> symbols;
  // For each axis of operand 0, the root axis that it is, or -1. Empty means the same position.
  std::vector<int> axes;

  bool operator==(const Op&) const = default;
};

std::string toString(const Op& op);

}  // namespace fuser
