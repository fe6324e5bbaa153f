// From a translated fusion to compiled kernels: passes, the segmenter (which flattens each
// candidate and asks the schedulers), lowering, the printer, NVRTC.
#include "codegen/printer.h"
#include "flat/overwriting.h"
#include "id_model/validator.h"
#include "lowering/lower.h"
#include "passes/passes.h"
#include "runtime/plan.h"
#include "segmenter/segmenter.h"
#include "support/containers.h"
#include "support/error.h"
#include "support/options.h"

namespace fuser {
namespace {

constexpr size_t kLongestName = 80;

// Pairs each result that one store makes with an input of its size that the same kernel is the last
// to read, as the gradient of the logits is with the logits.
std::map<int, int> findReusable(const std::vector<Segment>& segments,
                                const std::vector<Buffer>& buffers) {
  std::vector<int> stores(buffers.size());
  std::vector<const Segment*> lastReader(buffers.size());
  for (const Segment& piece : segments) {
    for (const FlatStore& store : piece.flat.stores) ++stores[store.buffer];
    for (const FlatValue& value : piece.flat.values) {
      if (value.buffer >= 0) lastReader[value.buffer] = &piece;
    }
  }
  std::map<int, int> reusable;
  for (const Segment& piece : segments) {
    for (const FlatStore& store : piece.flat.stores) {
      const Buffer& result = buffers[store.buffer];
      if (result.role != Buffer::Role::Output || stores[store.buffer] != 1) continue;
      const auto read = std::ranges::find_if(piece.flat.values, [&](const FlatValue& value) {
        if (value.buffer < 0 || lastReader[value.buffer] != &piece || stores[value.buffer] != 0)
          return false;
        const Buffer& input = buffers[value.buffer];
        return input.alignment == kVectorBytes && byteSize(input.type) == byteSize(result.type) &&
               input.span() == result.span() && canOverwrite(piece.flat, store, value.buffer);
      });
      if (read == piece.flat.values.end()) continue;
      reusable[store.buffer] = read->buffer;
      lastReader[read->buffer] = nullptr;
    }
  }
  return reusable;
}

void compileAll(std::vector<PlannedKernel>& kernels, const Target& target) {
  std::vector<KernelSource> sources;
  sources.reserve(kernels.size());
  for (const PlannedKernel& kernel : kernels) sources.push_back(kernel.source);
  const auto compiled = compileKernels(sources, target);
  for (int i = 0; i < count(kernels); ++i) kernels[i].kernel = compiled[i];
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
  const Fusion& fusion = *scheduled.fusion;
  debugPrint("schedule", [&] { return str(scheduled.scheduler, "\n", toString(fusion)); });
  if (debugEnabled("validate")) validateGraphs(fusion);
  const KernelIr lowered = lower(fusion, device);
  PrintedKernel printed = printKernel(lowered, name, scheduled.minimumBlocks);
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
          .blocksX = lowered.hardware.at(Parallel::BlockX).launched * cluster,
          .blocksY = lowered.hardware.at(Parallel::BlockY).launched,
          .scheduler = scheduled.scheduler,
          .statements = statementsOf(fusion),
          .cuts = {scheduled.cut},
          .bytesMoved = scheduled.bytesMoved};
}

ScheduledKernels planKernels(Fusion& fusion, const Program& program, const Device& device,
                             Plan& plan) {
  runPasses(fusion, device);
  debugPrint("ir", [&] { return toString(fusion); });
  if (debugEnabled("validate")) validateGraphs(fusion);

  ScheduledKernels schedules;
  const std::vector<Segment> segments = segment(fusion, device);
  for (const Segment& piece : segments) {
    debugPrint("segments",
               [&] { return str(toString(piece.flat), "cuts: ", join(piece.cuts, "; "), "\n"); });
    const size_t first = plan.kernels.size();
    for (ScheduledKernel& scheduled : piece.proposal.schedule(piece.flat)) {
      const std::string name = kernelName(program, statementsOf(*scheduled.fusion));
      plan.kernels.push_back(planKernel(scheduled, name, device));
      schedules.push_back(std::move(scheduled));
    }
    plan.kernels[first].cuts = piece.cuts;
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
      if (plan.kernels[i].kernel->spillBytes() == 0 || blocks == 1) continue;
      blocks = fewerBlocks(blocks);
      plan.kernels[i].source = planKernel(schedules[i], plan.kernels[i].source.name, device).source;
      again = true;
    }
    if (again) compileAll(plan.kernels, target);
  }
}

}  // namespace fuser
