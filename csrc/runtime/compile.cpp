// From a translated fusion to compiled kernels: passes, the segmenter (which flattens each
// candidate and asks the schedulers), lowering, the printer, NVRTC.
#include "codegen/printer.h"
#include "id_model/validator.h"
#include "lowering/deferred_epilogue.h"
#include "lowering/dependent_launch.h"
#include "lowering/lower.h"
#include "passes/passes.h"
#include "runtime/plan.h"
#include "scheduler/tools/product_tiles.h"
#include "segmenter/reuse.h"
#include "segmenter/segmenter.h"
#include "support/containers.h"
#include "support/error.h"
#include "support/options.h"

namespace fuser {
namespace {

constexpr size_t kLongestName = 80;

std::vector<int> statementsOf(const ScheduledKernel& kernel) {
  std::vector<int> statements = fuser::statementsOf(*kernel.fusion);
  for (const ScheduledKernel& sibling : kernel.siblings) {
    for (const int statement : statementsOf(sibling)) appendUnique(statements, statement);
  }
  std::ranges::sort(statements);
  return statements;
}

void compileAll(std::vector<PlannedKernel>& kernels, const Target& target) {
  std::vector<KernelSource> sources;
  sources.reserve(kernels.size());
  for (const PlannedKernel& kernel : kernels) sources.push_back(kernel.source);
  const auto compiled = compileKernels(sources, target);
  for (int i = 0; i < count(kernels); ++i) kernels[i].kernel = compiled[i];
}

PlannedKernel planPart(const ScheduledKernel& scheduled, const std::string& name,
                       const Device& device, bool isAlone) {
  const Fusion& fusion = *scheduled.fusion;
  debugPrint("schedule", [&] { return str(scheduled.scheduler, "\n", toString(fusion)); });
  if (debugEnabled("validate")) validateGraphs(fusion);
  KernelIr lowered = lower(fusion, device);
  if (scheduled.isDependent) overlapWithNeighbours(lowered, scheduled.startsNextLate);
  if (scheduled.mainloop && scheduled.mainloop->defers)
    interleaveWithMainloop(lowered, indexOf(scheduled.buffers, scheduled.mainloop->staged));
  PrintedKernel printed = isAlone              ? printKernel(lowered, name, scheduled.minimumBlocks)
                          : scheduled.mainloop ? printPart(lowered, name, RunBy::Warp)
                                               : printPart(lowered, name, RunBy::Block);
  debugPrint("cuda", [&] { return printed.code; });

  std::vector<bool> writes(fusion.buffers.size());
  for (const Store& store : fusion.stores) writes[store.layout.buffer] = true;
  const int cluster = lowered.launched(Parallel::Cluster);
  return {.source = {.name = name,
                     .code = std::move(printed.code),
                     .threadsX = lowered.launched(Parallel::ThreadX),
                     .threadsY = lowered.launched(Parallel::ThreadY),
                     .clusterBlocks = cluster,
                     .sharedBytes = static_cast<int>(lowered.sharedBytes),
                     .headers = std::move(printed.headers)},
          .buffers = scheduled.buffers,
          .writes = writes,
          .sizes = printed.sizes,
          .arguments = printed.arguments,
          .parameters = std::move(printed.parameters),
          .blocksX = lowered.hardware.at(Parallel::BlockX).launched * cluster,
          .blocksY = lowered.hardware.at(Parallel::BlockY).launched,
          .scheduler = scheduled.scheduler,
          .statements = statementsOf(scheduled),
          .cuts = scheduled.cuts,
          .bytesMoved = scheduled.bytesMoved};
}

// Only kernels as short as those around a small product gain from it.
bool overlapsLaunches(const std::vector<Segment>& segments, const Device& device) {
  const auto multiplies = [](const Segment& piece) { return piece.proposal.siblingThreads > 0; };
  const auto isLong = [](const Segment& piece) {
    return !piece.flat.contractions(Contraction::Matmul).empty();
  };
  return device.architecture >= kDependentLaunchArchitecture && segments.size() > 1 &&
         std::ranges::any_of(segments, multiplies) && std::ranges::none_of(segments, isLong) &&
         optimizationEnabled("dependent_launch");
}

// Such kernels gain less from loads that start several kernels ahead than they lose by sharing
// their multiprocessors.
bool computesMostWeights(const std::vector<Segment>& segments) {
  int lead = 0;
  for (const Segment& piece : segments) {
    if (piece.proposal.siblingThreads == 0) continue;
    const FlatFusion& flat = piece.flat;
    for (const int index : flat.contractions(Contraction::Product)) {
      const FlatValue& product = flat.values[index];
      const FlatValue& weight = flat.values[product.operands[weightOperand(flat, product)]];
      lead += weight.op.kind == OpKind::Read ? -1 : 1;
    }
  }
  return lead > 0;
}

}  // namespace

std::string kernelName(const Program& program, const std::vector<int>& statements) {
  std::vector<std::string> words = {"fuser"};
  for (const int statement : statements) {
    std::string word = statementName(program, statement);
    std::erase_if(word, [](char letter) {
      return std::isalnum(static_cast<unsigned char>(letter)) == 0 && letter != '_';
    });
    word.erase(0, word.find_first_not_of('_'));
    word.erase(word.find_last_not_of('_') + 1);
    if (!word.empty() && join(words, "_").size() + word.size() < kLongestName)
      appendUnique(words, word);
  }
  return words.size() == 1 ? "fuser_copy" : join(words, "_");
}

std::vector<int> statementsOf(const Fusion& fusion) {
  std::vector<int> statements;
  for (const Tensor* tensor : fusion.sorted()) {
    if (tensor->statement >= 0 && tensor->hasLoops()) statements.push_back(tensor->statement);
  }
  std::ranges::sort(statements);
  statements.erase(std::unique(statements.begin(), statements.end()), statements.end());
  return statements;
}

PlannedKernel planKernel(const ScheduledKernel& scheduled, const std::string& name,
                         const Device& device) {
  if (scheduled.mainloop) {
    return wrapInMainloop(planPart(scheduled, "epilogue", device, /*isAlone=*/false),
                          *scheduled.mainloop, name);
  }
  if (scheduled.siblings.empty()) return planPart(scheduled, name, device, /*isAlone=*/true);
  std::vector<PlannedKernel> parts = {planPart(scheduled, "run", device, /*isAlone=*/false)};
  for (const ScheduledKernel& sibling : scheduled.siblings)
    parts.push_back(planPart(sibling, "run", device, /*isAlone=*/false));
  return joinParts(parts, name, scheduled.minimumBlocks);
}

ScheduledKernels planKernels(Fusion& fusion, const Program& program, const Device& device,
                             Plan& plan) {
  runPasses(fusion, device);
  debugPrint("ir", [&] { return toString(fusion); });
  if (debugEnabled("validate")) validateGraphs(fusion);

  ScheduledKernels schedules;
  std::vector<Segment> segments = segment(fusion, device);
  delayOverwriting(segments, fusion.buffers);
  const bool overlaps = overlapsLaunches(segments, device);
  const bool isBoundByArithmetic = overlaps && computesMostWeights(segments);
  for (Buffer& buffer : fusion.buffers) buffer.isSteady = buffer.role == Buffer::Role::Input;
  std::vector<std::vector<std::string>> cuts;
  for (const Segment& piece : segments) {
    debugPrint("segments",
               [&] { return str(toString(piece.flat), "cuts: ", join(piece.cuts, "; "), "\n"); });
    for (const FlatStore& store : piece.flat.stores) fusion.buffers[store.buffer].isSteady = false;
    const size_t first = schedules.size();
    for (ScheduledKernel& scheduled : piece.proposal.schedule(piece.flat)) {
      scheduled.isDependent = overlaps;
      scheduled.startsNextLate = isBoundByArithmetic;
      if (!piece.isSibling) cuts.push_back(schedules.size() == first ? piece.cuts : scheduled.cuts);
      (piece.isSibling ? schedules.back().siblings : schedules).push_back(std::move(scheduled));
    }
  }
  for (int i = 0; i < count(schedules); ++i) {
    // A large matmul sets itself up while the kernel before zeroes its counter.
    const auto startsEarly = [&](int at) {
      return at < count(schedules) && schedules[at].mainloop &&
             optimizationEnabled("dependent_launch");
    };
    schedules[i].isDependent |= startsEarly(i + 1);
    plan.kernels.push_back(
        planKernel(schedules[i], kernelName(program, statementsOf(schedules[i])), device));
    plan.kernels[i].cuts = cuts[i];
    // The first is an ordinary launch, so all that wrote the inputs is over before any kernel
    // starts.
    plan.kernels[i].source.isDependent = (overlaps && i > 0) || startsEarly(i);
  }
  plan.buffers = fusion.buffers;
  plan.reusable = findReusable(segments, plan.buffers);
  return schedules;
}

void compile(Fusion& fusion, const Program& program, const Target& target, Plan& plan) {
  const Device& device = target.device;
  ScheduledKernels schedules = planKernels(fusion, program, device, plan);
  compileAll(plan.kernels, target);

  // A scheduler can only estimate registers. Fewer blocks at once are better than a spill.
  for (bool again = true; again;) {
    again = false;
    for (int i = 0; i < count(schedules); ++i) {
      int& blocks = schedules[i].minimumBlocks;
      if (plan.kernels[i].kernel->spillBytes() <= schedules[i].bearableSpill || blocks == 1)
        continue;
      blocks = fewerBlocks(blocks);
      KernelSource& source = plan.kernels[i].source;
      source.code = planKernel(schedules[i], source.name, device).source.code;
      again = true;
    }
    if (again) compileAll(plan.kernels, target);
  }
}

}  // namespace fuser
