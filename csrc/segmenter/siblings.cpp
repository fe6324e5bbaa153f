#include "segmenter/siblings.h"

#include "scheduler/tools/traffic.h"
#include "support/containers.h"
#include "support/error.h"
#include "support/options.h"

namespace fuser {
namespace {

constexpr int kMostSiblings = 6;
constexpr int kMostParameters = 32;  // of one, which leaves room for sizes in the 4 KiB of a launch
constexpr double kShortKernel = 12;  // launches. A longer one must not get its siblings' registers.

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

// Of their kernel, roughly. Each takes at most 8 bytes.
int countParameters(const FlatFusion& flat) {
  const auto isPassed = [](const FlatValue& value) {
    return value.buffer >= 0 || value.op.kind == OpKind::Argument;
  };
  return count(flat.stores) + static_cast<int>(std::ranges::count_if(flat.values, isPassed));
}

class Joiner {
 public:
  Joiner(std::vector<Segment>& segments, GroupOrder& order, const Device& device)
      : segments_(segments), order_(order), device_(device) {
    joinProducts();
    if (optimizationEnabled("shared_launches")) joinPointwise();
  }

  std::map<int, std::vector<int>> launches;

 private:
  void joinProducts() {
    std::map<std::pair<int, int>, std::vector<int>> readers;  // by buffer and size of block
    for (const int group : order_.groups()) {
      const Segment& piece = segments_[group];
      if (piece.proposal.siblingThreads == 0) continue;
      const AxisSet reduced = piece.flat.reducedAxes();
      for (const FlatValue& load : piece.flat.values) {
        if (load.buffer >= 0 && (load.axes & reduced) != 0)
          appendUnique(readers[{load.buffer, piece.proposal.siblingThreads}], group);
      }
    }
    for (const auto& [key, groups] : readers) {
      std::vector<int> parts;
      for (const int group : groups) {
        if (!order_.pointsOf(group).empty()) tryAdding(group, parts);
      }
      if (parts.size() > 1) shareDevice(segments_, parts, device_);
      finish(parts);
    }
  }

  void joinPointwise() {
    std::vector<int> parts;
    for (const int group : order_.groups()) {
      const Segment& piece = segments_[group];
      if (!piece.proposal.isPointwise || piece.proposal.cost > kShortKernel * launchCost(device_) ||
          countParameters(piece.flat) > kMostParameters || tryAdding(group, parts))
        continue;
      finish(std::exchange(parts, {group}));
    }
    finish(parts);
  }

  bool tryAdding(int group, std::vector<int>& parts) const {
    std::vector<int> more = parts;
    more.insert(std::ranges::upper_bound(more, group), group);
    const auto follows = [&](int part) { return overlap(order_.predecessors(part), more); };
    const bool fits = count(more) <= kMostSiblings && std::ranges::none_of(more, follows) &&
                      order_.closure(more) == more;
    if (fits) parts = more;
    return fits;
  }

  void finish(const std::vector<int>& parts) {
    if (parts.size() < 2) return;
    order_.merge(parts);
    launches[count(segments_)] = parts;
    segments_.emplace_back();
  }

  std::vector<Segment>& segments_;
  GroupOrder& order_;
  const Device& device_;
};

}  // namespace

std::map<int, std::vector<int>> joinSiblings(std::vector<Segment>& segments, GroupOrder& order,
                                             const Device& device) {
  return Joiner(segments, order, device).launches;
}

}  // namespace fuser
