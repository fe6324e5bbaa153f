// Large matmuls on Hopper: a hand-written mainloop, with whatever follows as its epilogue.
//
// Small kernels may surround it. One zeroes the counter of tiles, one copies an operand that TMA
// cannot load, and one adds up the partial results of a reduction.
#include "flat/passes.h"
#include "flat/reindex.h"
#include "scheduler/tools/epilogue.h"
#include "scheduler/tools/partials.h"
#include "scheduler/tools/traffic.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

constexpr int64_t kAlignment = kVectorBytes / 2;  // elements
constexpr double kProductsPerByte = 110;          // multiply-adds in the time of one byte
constexpr double kHidden = 0.5;                   // of the epilogue's traffic, by the mainloop
constexpr double kScattered = 16;                 // times the bytes of an access across the rows

class MatmulPlanner {
 public:
  MatmulPlanner(FlatFusion flat, const Device& device) : flat_(std::move(flat)), device_(device) {}

  Proposal plan() {
    assignRoles();
    std::optional<Proposal> after;
    if (const AxisSet reduced = checkEpilogue(); reduced != 0) {
      epilogue_.reduces =
          reduced == setOf(epilogue_.rows) ? Epilogue::Reduces::Columns : Epilogue::Reduces::Rows;
      auto [first, second] = splitInGroups(flat_, reduced, countPartials(flat_, epilogue_));
      after = proposeAll({std::move(second)}, device_, kPartialsReason);
      flat_ = std::move(first);
      products_ = flat_.contractions(Contraction::Matmul);
      FUSER_VETO_UNLESS(after, "no scheduler takes what follows the sums of a matmul's result");
    }
    describeMainloop();
    const std::optional<Proposal> before =
        proposeAll(before_, device_, "TMA cannot load a matmul's operand where it lies");
    FUSER_VETO_UNLESS(before, "no scheduler copies a matmul's operand");
    return {cost() + before->cost + (after ? after->cost : 0),
            [before = *before, after, flat = flat_, epilogue = epilogue_,
             mainloop = mainloop_](const FlatFusion& /*whole*/) {
              // Neither is a cut: the small kernels cost less than the one that is spared.
              ScheduledKernels kernels = before.schedule(flat);
              kernels.push_back(scheduleEpilogue(flat, epilogue, mainloop));
              if (after) std::ranges::move(after->schedule(flat), std::back_inserter(kernels));
              return kernels;
            },
            /*isFinal=*/true};
  }

 private:
  AxisSet axesOf(int product, int operand) const {
    return flat_.values[flat_.values[product].operands[operand]].axes & kept_;
  }

  // The columns are the side along which most of the results lie in memory.
  void assignRoles() {
    const FlatValue& first = flat_.values[products_[0]];
    for (const int product : products_) {
      for (const int operand : flat_.values[product].operands) {
        FUSER_VETO_UNLESS(flat_.values[operand].operands.empty(),
                          "TMA loads a matmul's operands, and neither computes nor gathers them");
      }
    }
    FUSER_VETO_UNLESS(count(products_) <= 2, "one kernel would have too many matmuls");
    k_ = members(first.reduced);
    kept_ = flat_.allAxes() & ~first.reduced;
    FUSER_VETO_UNLESS(kept_ != 0 && (axesOf(products_[0], 0) & axesOf(products_[0], 1)) == 0,
                      "it would use only a few of a matmul's results");
    inner_ = std::ranges::max(members(kept_), {}, [&](int axis) {
      const auto isAlong = [&](const FlatStore& store) {
        return store.axes == kept_ && flat_.stride(store.address, axis) == 1;
      };
      return std::pair(std::ranges::count_if(flat_.stores, isAlong), axis);
    });
    const AxisSet left = axesOf(products_[0], 0);
    ofColumns_ = left == 0 || (left & only(inner_)) != 0 ? 0 : 1;
    const AxisSet columns = axesOf(products_[0], ofColumns_) | only(inner_);
    epilogue_.rows = members(kept_ & ~columns);
    epilogue_.columns = members(columns & ~only(inner_));
    epilogue_.columns.push_back(inner_);
    for (const int index : products_) {
      const FlatValue& product = flat_.values[index];
      FUSER_VETO_UNLESS(product.reduced == first.reduced && product.op.source == first.op.source &&
                            product.operands[1 - ofColumns_] == first.operands[1 - ofColumns_] &&
                            (axesOf(index, ofColumns_) & ~columns) == 0 &&
                            (axesOf(index, 1 - ofColumns_) & columns) == 0,
                        "two matmuls share a kernel only if they share their rows");
    }
  }

  // Returns the axes that it reduces.
  AxisSet checkEpilogue() const {
    AxisSet reduced = 0;
    const auto isReduction = [&](int i) {
      return flat_.values[i].op.kind == OpKind::Reduce && !contains(products_, i);
    };
    const std::vector<bool> isLater = flat_.computedFrom(isReduction);
    const std::vector<bool> follows =
        flat_.computedFrom([&](int i) { return contains(products_, i); });
    for (int i = 0; i < count(flat_.values); ++i) {
      const FlatValue& value = flat_.values[i];
      if (isReduction(i)) {
        reduced |= value.reduced;
        FUSER_VETO_UNLESS(
            (reduced == setOf(epilogue_.rows) || reduced == setOf(epilogue_.columns)) &&
                value.reduced == reduced && value.axes == (kept_ & ~reduced),
            "a matmul's epilogue reduces either whole rows or whole columns");
      }
      FUSER_VETO_UNLESS(value.ordered == 0 && (!isLater[i] || (value.axes & reduced) == 0),
                        "no block has a whole row or column of a matmul's result");
      // Its check of the index is a call, around which ptxas would wait for each wgmma.
      FUSER_VETO_UNLESS(value.op.symbols.empty() && value.op.kind != OpKind::CheckIndex,
                        "a matmul's epilogue cannot gather");
    }
    for (const FlatStore& store : flat_.stores) {
      FUSER_VETO_UNLESS(follows[store.value] && store.indices.empty() &&
                            store.axes == (isLater[store.value] ? kept_ & ~reduced : kept_),
                        "only the matmul's elements have a thread to store them");
    }
    return reduced;
  }

  // How far apart the elements are along these axes merged, if that is the same everywhere.
  std::optional<Expr> strideAlong(const Expr& address, const std::vector<int>& axes) const {
    if (axes.empty()) return std::nullopt;
    const Expr stride = flat_.stride(address, axes.back());
    Expr merged = 0;
    Indices symbols;
    for (const int axis : axes) {
      merged = merged * flat_.extent(axis) + flat_.axes[axis];
      symbols.push_back(flat_.axes[axis]);
    }
    const Expr rest = substitute(address, symbols, Indices(symbols.size(), 0));
    return address == rest + stride * merged ? std::optional(stride) : std::nullopt;
  }

  Expr offsetOf(const FlatValue& load) const {
    return substitute(load.op.expr, flat_.axes, Indices(flat_.axes.size(), 0));
  }

  bool isPlainLoad(const FlatValue& value) const {
    return value.op.kind == OpKind::Read && value.op.condition == 1 &&
           value.type == mainloop_.dtype;
  }

  std::optional<MatmulOperand> inPlace(const FlatValue& load, const std::vector<int>& side) const {
    if (!isPlainLoad(load) || flat_.source->buffers[load.buffer].alignment < kVectorBytes)
      return std::nullopt;
    const std::optional<Expr> alongK = strideAlong(load.op.expr, k_);
    const std::optional<Expr> alongSide = strideAlong(load.op.expr, side);
    if (!alongK || !alongSide || (*alongK != 1 && *alongSide != 1)) return std::nullopt;
    const Expr extent = flat_.volume(setOf(side));
    const MatmulOperand operand =
        *alongK == 1
            ? MatmulOperand{load.buffer, offsetOf(load), extent, mainloop_.k, *alongSide, true}
            : MatmulOperand{load.buffer, offsetOf(load), mainloop_.k, extent, *alongK, false};
    const bool fits = flat_.source->sizes.holds(
        both(both(equal(operand.offset % kAlignment, 0), equal(operand.stride % kAlignment, 0)),
             lessEqual(operand.length, operand.stride)));
    return fits ? std::optional(operand) : std::nullopt;
  }

  MatmulOperand describe(int value, const std::vector<int>& side) {
    if (const std::optional<MatmulOperand> operand = inPlace(flat_.values[value], side))
      return *operand;
    const Expr lines = flat_.volume(setOf(side));
    const Expr stride = ceilDiv(mainloop_.k, kAlignment) * kAlignment;
    FlatFusion copy{flat_.source};
    ValueBuilder builder(copy);
    Reindexer copies(flat_, copy, builder);
    const Expr line = addAxis(copy, "line", lines);
    const Expr element = addAxis(copy, "element", stride);
    copies.place(side, line);
    copies.place(k_, element);
    const int copied = copies.value(value);
    return {fill(std::move(copy), copied, mainloop_.dtype), 0, lines, mainloop_.k, stride};
  }

  // Has a kernel store the value at every point of its axes, in a new buffer, which it returns.
  int fill(FlatFusion kernel, int value, Type type) {
    kernel.values.push_back({.op = {.kind = OpKind::Copy},
                             .type = type,
                             .operands = {value},
                             .axes = kernel.allAxes()});
    FlatStore store = storeToScratch(kernel, count(kernel.values) - 1);
    store.value = value;
    kernel.stores = {store};
    kernel.prune();
    arrangeAxes(kernel);
    before_.push_back(std::move(kernel));
    return store.buffer;
  }

  // The mainloop adds a bias itself, if that is all that happens to the product. Returns the value
  // that it then rounds.
  int takeBias(int position) {
    const int product = products_[position];
    std::vector<int> users;
    for (int i = 0; i < count(flat_.values); ++i) {
      if (contains(flat_.values[i].operands, product)) users.push_back(i);
    }
    if (users.size() != 1 || std::ranges::count(flat_.stores, product, &FlatStore::value) > 0)
      return product;
    const FlatValue& sum = flat_.values[users[0]];
    if (sum.op.kind != OpKind::Math || sum.op.math != Math::Add) return product;
    const FlatValue& bias = flat_.values[sum.operands[sum.operands[0] == product ? 1 : 0]];
    if (!isPlainLoad(bias) || (bias.axes & ~setOf(epilogue_.columns)) != 0) return product;
    const std::optional<Expr> stride = strideAlong(bias.op.expr, epilogue_.columns);
    if (!stride) return product;
    mainloop_.biases.push_back({position, bias.buffer, offsetOf(bias), *stride});
    return users[0];
  }

  void describeMainloop() {
    const FlatValue& first = flat_.values[products_[0]];
    mainloop_ = {.dtype = first.op.source,
                 .m = flat_.volume(setOf(epilogue_.rows)),
                 .n = flat_.volume(setOf(epilogue_.columns)),
                 .k = flat_.volume(first.reduced)};
    FlatFusion zero{flat_.source};
    const int value = ValueBuilder(zero).constant(int64_t{0}, DType::Int32);
    mainloop_.counter = fill(std::move(zero), value, DType::Int32);
    mainloop_.a = describe(first.operands[1 - ofColumns_], epilogue_.rows);
    for (int i = 0; i < count(products_); ++i) {
      mainloop_.b.push_back(
          describe(flat_.values[products_[i]].operands[ofColumns_], epilogue_.columns));
      epilogue_.staged.push_back(takeBias(i));
    }
    FUSER_VETO_UNLESS(mainloop_.b[0].isAlongK == mainloop_.b.back().isAlongK,
                      "the matmuls' weights have unlike layouts");
    const Expr tiles = ceilDiv(mainloop_.m, Mainloop::kTileSide) *
                       ceilDiv(mainloop_.n, Mainloop::kTileSide / count(products_));
    mainloop_.clusters = minimum(tiles, device_.multiprocessors / 2);
  }

  double cost() const {
    double bytes = 0;
    for (const Access& access : accessesOf(flat_)) {
      if (access.axes != kept_) continue;
      const bool isAlong = flat_.stride(access.address, inner_) == 1;
      bytes += static_cast<double>(access.bytes) * (isAlong ? kHidden : kScattered);
    }
    const double products = static_cast<double>(flat_.estimate(kept_)) *
                            static_cast<double>(flat_.estimate(setOf(k_))) * count(products_);
    return launchCost(device_) + bytes + products / kProductsPerByte;
  }

  FlatFusion flat_;
  std::vector<int> products_ = flat_.contractions(Contraction::Matmul);
  const Device& device_;
  AxisSet kept_ = 0;
  std::vector<int> k_;
  int inner_ = 0;      // the axis along which a lane's vector lies
  int ofColumns_ = 0;  // the operand that has it
  Epilogue epilogue_;
  Mainloop mainloop_;
  std::vector<FlatFusion> before_;
};

}  // namespace

std::optional<Proposal> proposeMatmul(const FlatFusion& flat, const Device& device,
                                      SecondKernel /*second*/) {
  if (flat.contractions(Contraction::Matmul).empty()) return std::nullopt;
  return MatmulPlanner(flat, device).plan();
}

}  // namespace fuser
