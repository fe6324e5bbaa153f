// The loop nest: which statements go in which loop, in what order, and what must wait for what.
#include "lowering/lower.h"

#include <ranges>
#include <set>

#include "lowering/access_lowering.h"
#include "lowering/vectorize.h"
#include "support/containers.h"
#include "support/error.h"
#include "support/options.h"

namespace fuser {
namespace {

using Kind = Statement::Kind;
using Tensors = std::vector<const Tensor*>;
using Statements = std::vector<Statement>;

// Half of what 32 bits hold, since the last tile may reach as far again past the end.
constexpr int64_t kNarrowIndexLimit = int64_t{1} << 30;
constexpr int64_t kMostUnrolled = 512;
constexpr int64_t kMostBlocksY = 65535;

bool needsWideIndices(const Fusion& fusion) {
  std::unordered_set<Expr> asked;
  bool wide = false;
  const auto require = [&](const Expr& fits) {
    if (!wide && asked.insert(fits).second) wide = !fusion.sizes.holds(fits);
  };
  for (const Buffer& buffer : fusion.buffers) require(less(buffer.span(), kNarrowIndexLimit));
  for (const Tensor& tensor : fusion.tensors()) {
    Expr volume = 1;
    for (const Id* id : tensor.logical) volume = volume * id->extent;
    require(less(volume, kNarrowIndexLimit));
    // A split by a huge factor reaches further past the end than that limit leaves room for.
    double iterations = 1;
    for (const Id* id : tensor.loop) iterations *= static_cast<double>(id->extent.range().low);
    wide |= iterations > 2 * kNarrowIndexLimit;
    if (tensor.op.kind != OpKind::Iota) continue;
    visit(tensor.op.expr, [&](const Expr& part) {
      require(forAll(both(less(part, kNarrowIndexLimit), less(-kNarrowIndexLimit, part)),
                     tensor.op.symbols));
    });
  }
  return wide;
}

bool waitsForOthers(const Statement& statement) {
  return contains(std::array{Kind::GroupReduce, Kind::TileReduce, Kind::GroupScan, Kind::GroupSort,
                             Kind::Barrier},
                  statement.kind);
}

// Whether its readers find it in shared memory, as they do a product's sums.
bool isHandedOver(const Tensor& tensor) {
  const auto& tile = tensor.op.tile;
  return tensor.memory == Memory::Shared ||
         (tile && tile->role == ProductTile::Role::Weights && tensor.contracts());
}

bool readsShared(const Statement& statement) {
  return std::ranges::any_of(statement.operands, [](const TensorIndex& access) {
    return access.tensor->memory == Memory::Shared;
  });
}

// Registers cannot be indexed at run time.
bool indexesRegisters(const Statement& statement, const Expr& index) {
  const auto indexes = [&](const TensorIndex& access) {
    return access.tensor != nullptr && access.tensor->memory == Memory::Local &&
           dependsOn(access.index, index);
  };
  return indexes(statement.target) || std::ranges::any_of(statement.operands, indexes);
}

int64_t unrolledLength(const Statements& statements) {
  int64_t longest = 1;
  for (const Statement& statement : statements) {
    const int64_t copies =
        statement.unroll == Statement::Unroll::Always ? statement.extent.constant() : 1;
    longest = std::max(longest, copies * unrolledLength(statement.body));
  }
  return longest;
}

class Lowering {
 public:
  explicit Lowering(const Fusion& fusion)
      : kernel_{.fusion = &fusion},
        promotion_(fusion),
        indexer_(promotion_),
        accesses_(promotion_, indexer_, kernel_) {}

  KernelIr run(const Device& device) {
    const Fusion& fusion = *kernel_.fusion;
    debugPrint("ids", [&] { return toString(promotion_.graph()) + toString(promotion_); });
    describeLaunch(device);
    Tensors tensors;
    for (const Tensor* tensor : fusion.sorted()) {
      if (tensor->hasLoops()) tensors.push_back(tensor);
    }
    kernel_.body = scope(tensors, {});
    const auto firstAcross = std::ranges::find_if(kernel_.body, [](const Statement& statement) {
      return anyStatement(statement,
                          [](const Statement& part) { return part.group.acrossCluster; });
    });
    if (firstAcross != kernel_.body.end())
      kernel_.body.insert(firstAcross, {.kind = Kind::ClusterWait});
    kernel_.wideIndices = needsWideIndices(fusion);
    return std::move(kernel_);
  }

 private:
  // A loop with the tensors in it, or a tensor that has no loop left.
  struct Child {
    const Loop* loop = nullptr;
    Tensors tensors;
  };
  struct Context {
    int depth = 0;
    bool repeats = false;     // some loop around it is a real one
    bool unswitched = false;  // every inline predicate is known to hold
    Expr iteration = 0;       // of the innermost such loop
  };

  void describeLaunch(const Device& device) {
    for (const Parallel parallel : {Parallel::BlockX, Parallel::BlockY, Parallel::Cluster,
                                    Parallel::ThreadX, Parallel::ThreadY}) {
      kernel_.hardware[parallel] = {indexer_.index(parallel), indexer_.launched(parallel)};
    }
    for (const Loop& loop : promotion_.loops()) {
      if (loop.isTrivial() || loop.parallel == Parallel::Serial ||
          loop.parallel == Parallel::BlockX || loop.parallel == Parallel::Unswitch) {
        continue;
      }
      const Tensor& member = *loop.members[0];
      const int depth = indexOf(promotion_.nest(member).loops, &loop);
      const auto what = [&] {
        return str("axis ", depth, " of ", member.name(), ", ", toString(*member.loop[depth]));
      };
      FUSER_CHECK(loop.promotion->extent.isConstant(), what(), ", must have a constant extent");
      const int64_t threads = indexer_.launched(Parallel::ThreadX).range().high *
                              indexer_.launched(Parallel::ThreadY).range().high;
      FUSER_CHECK(!isThread(loop.parallel) || threads <= device.threadsPerBlock, what(),
                  ", makes a block of ", threads, " threads, and the limit is ",
                  device.threadsPerBlock);
      const int64_t limit = loop.parallel == Parallel::Cluster  ? device.blocksPerCluster
                            : loop.parallel == Parallel::BlockY ? kMostBlocksY
                                                                : INT64_MAX;
      FUSER_CHECK(loop.promotion->extent.constant() <= limit, what(), ", is past the limit of ",
                  limit);
    }
    FUSER_CHECK(kernel_.sharedBytes <= device.sharedBytesPerBlock,
                "the tensors in shared memory take ", kernel_.sharedBytes,
                " bytes, and the limit is ", device.sharedBytesPerBlock);
  }

  // In an order that respects who reads whom. Loads go as early as they can. Products are
  // collected as late, so that they share a barrier.
  std::vector<Child> childrenOf(const Tensors& tensors, int depth) const {
    std::vector<Child> children;
    std::unordered_map<const void*, int> indexOfChild;  // by loop, and by tensor
    for (const Tensor* tensor : tensors) {
      const std::vector<const Loop*>& loops = promotion_.nest(*tensor).loops;
      const Loop* loop = depth < count(loops) ? loops[depth] : nullptr;
      const int index = loop == nullptr ? count(children)
                                        : indexOfChild.emplace(loop, count(children)).first->second;
      if (index == count(children)) children.push_back({loop});
      children[index].tensors.push_back(tensor);
      indexOfChild[tensor] = index;
    }
    std::vector<std::vector<int>> successors(children.size());
    std::vector<int> waitingFor(children.size());
    for (const Tensor* tensor : tensors) {
      for (const Tensor* operand : tensor->operands) {
        const auto found = indexOfChild.find(operand);
        if (found == indexOfChild.end() || found->second == indexOfChild[tensor]) continue;
        successors[found->second].push_back(indexOfChild[tensor]);
        ++waitingFor[indexOfChild[tensor]];
      }
    }
    std::set<std::pair<int, int>> ready;
    const auto release = [&](int child) {
      const Tensors& own = children[child].tensors;
      const auto collects = [](const Tensor* tensor) { return tensor->op.kind == OpKind::Collect; };
      const int rank = own.back()->op.kind == OpKind::Read  ? 0
                       : std::ranges::any_of(own, collects) ? 2
                                                            : 1;
      if (waitingFor[child] == 0) ready.emplace(rank, child);
    };
    for (int i = 0; i < count(children); ++i) release(i);
    std::vector<Child> ordered;
    while (!ready.empty()) {
      const int next = ready.extract(ready.begin()).value().second;
      ordered.push_back(children[next]);
      for (const int successor : successors[next]) {
        --waitingFor[successor];
        release(successor);
      }
    }
    for (int i = 0; i < count(children); ++i) {
      FUSER_CHECK(waitingFor[i] == 0, "the loop over axis ", depth, " of ",
                  children[i].tensors[0]->name(),
                  " would have to run both before and after another: inline fewer tensors in it, "
                  "or those between too");
    }
    return ordered;
  }

  Statements scope(const Tensors& tensors, const Context& context) {
    // All bodies come first: reading a shared tensor is what tells whether it crosses threads.
    const std::vector<Child> children = childrenOf(tensors, context.depth);
    std::vector<Statements> bodies;
    bodies.reserve(children.size());
    for (const Child& child : children) bodies.push_back(body(child, context));

    Statements result;
    Tensors unfinished;  // written to shared memory, and not yet waited for
    Tensors unpacked;
    for (int i = 0; i < count(children); ++i) {
      Tensors own = children[i].tensors;
      std::erase_if(own, [&](const Tensor* tensor) {
        return tensor->inlinePosition != context.depth || tensor->memory == Memory::Global;
      });
      prepareReads(children[i], context.depth, unfinished, unpacked, result);
      for (const Tensor* tensor : own) {
        if (!kernel_.allocations.at(tensor).scalar)
          result.push_back({.kind = Kind::Declare, .target = {tensor}});
        // The last iteration's readers must be done before this one overwrites it.
        if (context.repeats && accesses_.crossesThreads(*tensor))
          result.push_back({.kind = Kind::Barrier});
        if (isHandedOver(*tensor)) unfinished.push_back(tensor);
      }
      std::ranges::move(bodies[i], std::back_inserter(result));
      groupReduce(own, context, result);
      for (const Tensor* tensor : own) {
        if (has(tensor->op.kind, kOrdered)) result.push_back(scanOrSort(*tensor));
      }
    }
    return result;
  }

  void prepareReads(const Child& child, int depth, Tensors& unfinished, Tensors& unpacked,
                    Statements& result) const {
    Tensors reads;
    for (const Tensor* tensor : child.tensors) {
      for (const Tensor* operand : tensor->operands) {
        if (isHandedOver(*operand) || operand->staysPacked) appendUnique(reads, operand);
      }
    }
    for (const Tensor* operand : reads) {
      if (contains(unfinished, operand)) {
        result.push_back({.kind = Kind::WaitCopies});
        const auto crosses = [&](const Tensor* tensor) {
          return tensor->op.tile || accesses_.crossesThreads(*tensor);
        };
        if (std::ranges::any_of(unfinished, crosses)) result.push_back({.kind = Kind::Barrier});
        unfinished.clear();
      }
      if (operand->inlinePosition != depth || !kernel_.allocations.at(operand).packed ||
          contains(child.tensors, operand))
        continue;
      if (contains(unpacked, operand))
        result.push_back({.kind = Kind::KeepPacked, .target = {operand}});
      unpacked.push_back(operand);
    }
  }

  // Single values of one kind cross the threads together, behind one barrier.
  void groupReduce(const Tensors& tensors, const Context& context, Statements& result) const {
    const auto reusesBuffer = [](const Tensor* tensor) {
      return tensor->op.tile && tensor->op.tile->sharedBytes() > 0 && tensor->op.tile->buffers == 1;
    };
    // The last tile's sums must have been collected.
    if (context.repeats && std::ranges::any_of(tensors, reusesBuffer))
      result.push_back({.kind = Kind::Barrier});
    const auto first = static_cast<std::ptrdiff_t>(result.size());
    const auto single = [&](const Tensor* tensor) {
      return kernel_.allocations.at(tensor).elements == 1;
    };
    for (const Tensor* tensor : tensors) {
      if (const auto& tile = tensor->op.tile) {
        result.push_back({.kind = Kind::TileReduce,
                          .operands = {{tensor}},
                          .index = context.iteration % tile->buffers,
                          .group = {.acrossCluster = tile->clusterBlocks > 1}});
      }
      const ThreadGroup group =
          tensor->op.kind == OpKind::Reduce ? accesses_.groupOf(*tensor) : ThreadGroup{};
      if (group == ThreadGroup{}) continue;
      auto statement =
          std::find_if(result.begin() + first, result.end(), [&](const Statement& other) {
            const Tensor* partner = other.operands[0].tensor;
            return other.group == group && partner->op.reducer == tensor->op.reducer &&
                   partner->type == tensor->type && single(partner) && single(tensor) &&
                   other.operands.size() < 4;
          });
      if (statement == result.end())
        statement = result.insert(statement, {.kind = Kind::GroupReduce, .group = group});
      statement->operands.push_back({tensor});
    }
  }

  // A thread holds [chunks][run][width] elements. Those of a run are neighbours along the axis, and
  // the other threads' runs lie between two chunks.
  Statement scanOrSort(const Tensor& tensor) const {
    int64_t held = 1;
    int64_t run = 1;
    for (const int depth : tensor.orderedLoops) {
      const Loop& loop = *promotion_.nest(tensor).loops[depth];
      if (loop.isTrivial()) continue;
      if (isHardware(loop.parallel)) {
        run = 1;
      } else if (depth >= tensor.inlinePosition) {
        held *= loop.promotion->extent.constant();
        run *= loop.promotion->extent.constant();
      }
    }
    return {.kind = tensor.op.kind == OpKind::Scan ? Kind::GroupScan : Kind::GroupSort,
            .target = {&tensor},
            .extent = run,
            .group = accesses_.groupOf(tensor),
            .width = kernel_.allocations.at(&tensor).elements / held};
  }

  // Whether it is the loop over the steps of a reverse scan.
  bool descends(const Child& child) const {
    return std::ranges::any_of(child.tensors, [&](const Tensor* tensor) {
      const int depth = indexOf(promotion_.nest(*tensor).loops, child.loop);
      return tensor->op.reverse && depth < tensor->inlinePosition &&
             contains(tensor->orderedLoops, depth);
    });
  }

  Statements body(const Child& child, const Context& context) {
    if (child.loop == nullptr) {
      const Tensor& tensor = *child.tensors[0];
      return accesses_.assign(tensor, context.unswitched ? 1 : indexer_.position(tensor).predicate);
    }
    const Loop& loop = *child.loop;
    const bool real = !loop.isTrivial() && !isHardware(loop.parallel);
    const Context inner{context.depth + 1, context.repeats || real, context.unswitched,
                        real ? indexer_.index(loop) : context.iteration};
    Statements statements = loopAround(child, scope(child.tensors, inner));
    if (loop.parallel != Parallel::Unswitch || context.unswitched ||
        anyStatement({.body = statements}, waitsForOthers)) {
      return statements;
    }
    const Expr whole = unswitchPredicate(child, context.depth);
    if (whole.isConstant()) return statements;
    return {{.kind = Kind::If,
             .condition = whole,
             .body = loopAround(
                 child, scope(child.tensors, {inner.depth, inner.repeats, true, inner.iteration})),
             .otherwise = std::move(statements)}};
  }

  // A remainder is not monotonic, so this bounds each predicate rather than trying the last
  // iteration.
  Expr unswitchPredicate(const Child& child, int depth) {
    Expr whole = 1;
    for (const Tensor* tensor : child.tensors) {
      Indices indices;
      for (const Loop* loop : promotion_.nest(*tensor).loops | std::views::drop(depth)) {
        if (!isHardware(loop->parallel)) indices.push_back(indexer_.index(*loop));
      }
      whole = both(whole, forAll(indexer_.position(*tensor).predicate, indices));
    }
    return whole;
  }

  Statements loopAround(const Child& child, Statements statements) {
    const Loop& loop = *child.loop;
    if (loop.isTrivial() || isHardware(loop.parallel)) return statements;
    Statement result{.kind = Kind::For,
                     .index = indexer_.index(loop),
                     .extent = loop.promotion->extent,
                     .descends = descends(child),
                     .body = std::move(statements)};
    const bool asked = loop.parallel == Parallel::Unroll || loop.parallel == Parallel::Vectorize;
    const bool needed = anyStatement(
        result, [&](const Statement& part) { return indexesRegisters(part, result.index); });
    if ((asked || needed) && result.extent.isConstant() &&
        result.extent.constant() * unrolledLength(result.body) <= kMostUnrolled) {
      result.unroll = Statement::Unroll::Always;
    } else if (anyStatement(result, readsShared) && !anyStatement(result, waitsForOthers)) {
      // For global memory, the schedule has said how many loads go together.
      result.unroll = Statement::Unroll::Some;
    }
    const Tensor& tensor = *child.tensors[0];
    if (loop.parallel != Parallel::Vectorize || child.tensors.size() > 1 ||
        result.body.back().kind != Kind::Assign || result.body[0].kind == Kind::Declare) {
      return {result};
    }
    Statements vectorized = vectorize(result, kernel_);
    if (tensor.prefetches && result.body.size() == 1) addPrefetch(tensor, result, vectorized);
    return vectorized;
  }

  void addPrefetch(const Tensor& load, const Statement& vectorLoop, Statements& statements) {
    for (const Loop* loop : promotion_.nest(load).loops) {
      if (loop->isTrivial() || loop->parallel != Parallel::Serial) continue;
      const Expr iteration = indexer_.index(*loop);
      TensorIndex next =
          substitute(substitute(vectorLoop.body[0], vectorLoop.index, 0), iteration, iteration + 1)
              .operands[0];
      next.condition = both(next.condition, less(iteration + 1, loop->promotion->extent));
      statements.push_back({.kind = Kind::Prefetch, .operands = {next}});
      return;
    }
  }

  KernelIr kernel_;
  LoopPromotion promotion_;
  Indexer indexer_;
  AccessLowering accesses_;
};

}  // namespace

KernelIr lower(const Fusion& fusion, const Device& device) { return Lowering(fusion).run(device); }

}  // namespace fuser
