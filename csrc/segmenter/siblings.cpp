#include "segmenter/siblings.h"

#include "scheduler/tools/traffic.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

constexpr int kMostSiblings = 6;

// Each needs only enough blocks for its share of the GPU.
void shareDevice(std::vector<Segment>& segments, const std::vector<int>& parts,
                 const Device& device) {
  int64_t all = 0;
  for (const int part : parts) all += Traffic(segments[part].flat).bytes();
  for (const int part : parts) {
    Segment& piece = segments[part];
    Device share = device;
    share.multiprocessors =
        static_cast<int>(ceilDiv(device.multiprocessors * Traffic(piece.flat).bytes(), all));
    try {
      Proposal proposal = propose(piece.flat, share);
      if (proposal.siblingThreads == piece.proposal.siblingThreads)
        piece.proposal = std::move(proposal);
    } catch (const Refusal&) {
      continue;  // the shape for the whole GPU will do
    }
  }
}

}  // namespace

std::map<int, std::vector<int>> joinSiblings(std::vector<Segment>& segments, GroupOrder& order,
                                             const Device& device) {
  std::map<std::pair<int, int>, std::vector<int>> readers;  // by buffer and size of block
  for (const int group : order.groups()) {
    const Segment& piece = segments[group];
    if (piece.proposal.siblingThreads == 0) continue;
    const AxisSet reduced = piece.flat.reducedAxes();
    for (const FlatValue& load : piece.flat.values) {
      if (load.buffer >= 0 && (load.axes & reduced) != 0)
        appendUnique(readers[{load.buffer, piece.proposal.siblingThreads}], group);
    }
  }
  std::map<int, std::vector<int>> launches;
  for (const auto& [key, groups] : readers) {
    std::vector<int> parts;
    for (const int group : groups) {
      if (order.pointsOf(group).empty() || count(parts) == kMostSiblings) continue;
      std::vector<int> more = parts;
      more.insert(std::ranges::upper_bound(more, group), group);
      const auto follows = [&](int part) { return overlap(order.predecessors(part), more); };
      if (std::ranges::none_of(more, follows) && order.closure(more) == more) parts = more;
    }
    if (parts.size() < 2) continue;
    shareDevice(segments, parts, device);
    order.merge(parts);
    launches[count(segments)] = parts;
    segments.emplace_back();
  }
  return launches;
}

}  // namespace fuser
