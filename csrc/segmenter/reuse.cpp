#include "segmenter/reuse.h"

#include "flat/overwriting.h"
#include "support/containers.h"

namespace fuser {
namespace {

constexpr int64_t kLargeElements = int64_t{1} << 22;

bool fitsOver(const FlatFusion& flat, const FlatStore& store, int read,
              const std::vector<Buffer>& buffers) {
  const Buffer& result = buffers[store.buffer];
  const Buffer& input = buffers[read];
  return result.role == Buffer::Role::Output && input.alignment == kVectorBytes &&
         byteSize(input.type) == byteSize(result.type) && input.span() == result.span() &&
         canOverwrite(flat, store, read);
}

bool reads(const Segment& piece, int buffer) {
  return std::ranges::count(piece.flat.values, buffer, &FlatValue::buffer) > 0;
}

// Whether `other` reads or writes what `piece` writes.
bool feeds(const Segment& piece, const Segment& other) {
  return std::ranges::any_of(piece.flat.stores, [&](const FlatStore& store) {
    return reads(other, store.buffer) ||
           std::ranges::count(other.flat.stores, store.buffer, &FlatStore::buffer) > 0;
  });
}

}  // namespace

void delayOverwriting(std::vector<Segment>& segments, const std::vector<Buffer>& buffers) {
  const auto multiplies = [](const Segment& piece) { return piece.proposal.siblingThreads > 0; };
  const auto isSibling = [&](int i) { return i < count(segments) && segments[i].isSibling; };
  for (int i = count(segments) - 2; i >= 0; --i) {
    const Segment& piece = segments[i];
    const auto isTarget = [&](const FlatValue& load) {
      const auto fits = [&](const FlatStore& store) {
        return fitsOver(piece.flat, store, load.buffer, buffers);
      };
      return load.buffer >= 0 && buffers[load.buffer].role == Buffer::Role::Input &&
             std::ranges::any_of(piece.flat.stores, fits) &&
             buffers[load.buffer].span().range().high >= kLargeElements;
    };
    const auto target = std::ranges::find_if(piece.flat.values, isTarget);
    if (target == piece.flat.values.end() || multiplies(piece) || isSibling(i) || isSibling(i + 1))
      continue;
    int last = count(segments) - 1;
    while (!reads(segments[last], target->buffer)) --last;
    while (isSibling(last + 1)) ++last;
    const auto first = segments.begin() + i;
    const auto end = segments.begin() + last + 1;
    const auto blocks = [&](const Segment& other) {
      return multiplies(other) || feeds(piece, other) || feeds(other, piece);
    };
    if (std::none_of(first + 1, end, blocks)) std::rotate(first, first + 1, end);
  }
}

std::map<int, int> findReusable(const std::vector<Segment>& segments,
                                const std::vector<Buffer>& buffers) {
  std::vector<int> stores(buffers.size());
  std::vector<const Segment*> lastReader(buffers.size());
  const Segment* launch = nullptr;  // its first part
  for (const Segment& piece : segments) {
    if (!piece.isSibling) launch = &piece;
    for (const FlatStore& store : piece.flat.stores) ++stores[store.buffer];
    for (const FlatValue& value : piece.flat.values) {
      const auto readsToo = [&](const Segment& other) { return reads(other, value.buffer); };
      if (value.buffer >= 0)
        lastReader[value.buffer] = std::any_of(launch, &piece, readsToo) ? nullptr : &piece;
    }
  }
  std::map<int, int> reusable;
  for (const Segment& piece : segments) {
    for (const FlatStore& store : piece.flat.stores) {
      if (stores[store.buffer] != 1) continue;
      const auto read = std::ranges::find_if(piece.flat.values, [&](const FlatValue& value) {
        if (value.buffer < 0 || lastReader[value.buffer] != &piece || stores[value.buffer] != 0)
          return false;
        return fitsOver(piece.flat, store, value.buffer, buffers);
      });
      if (read == piece.flat.values.end()) continue;
      reusable[store.buffer] = read->buffer;
      lastReader[read->buffer] = nullptr;
    }
  }
  return reusable;
}

}  // namespace fuser
