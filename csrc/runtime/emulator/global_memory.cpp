#include "runtime/emulator/global_memory.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "runtime/emulator/finding.h"

namespace fuser::emulator {

GlobalMemory::GlobalMemory(std::span<const MemoryRegion> regions, WrittenBytes& written) {
  for (const MemoryRegion& region : regions) {
    Buffer& buffer = buffers_.emplace_back(Buffer{reinterpret_cast<uintptr_t>(region.data),
                                                  region.bytes, region.writable, region.isSteady});
    auto tracked = written.upper_bound(buffer.start);
    if (tracked == written.begin()) continue;
    auto& [start, marks] = *--tracked;
    if (buffer.start + buffer.bytes <= start + marks.size()) {
      buffer.written = marks.data() + (buffer.start - start);
    }
  }
}

void GlobalMemory::checkRead(const void* address, int bytes, int alignment, bool isEarly) {
  const uint8_t* written = check(false, address, bytes, alignment, isEarly);
  FUSER_EXPECT(written == nullptr || std::memchr(written, 0, bytes) == nullptr,
               describe(false, address, bytes), ", which are unwritten");
}

void GlobalMemory::checkWrite(const void* address, int bytes, int alignment, bool isEarly) {
  if (uint8_t* written = check(true, address, bytes, alignment, isEarly))
    std::memset(written, 1, bytes);
}

const GlobalMemory::Buffer* GlobalMemory::find(uintptr_t address, int bytes, bool writing) const {
  for (const Buffer& buffer : buffers_) {
    const uintptr_t offset = address - buffer.start;
    const bool inside = offset < buffer.bytes && offset + bytes <= buffer.bytes;
    if (inside && (buffer.writable || !writing)) return &buffer;
  }
  return nullptr;
}

std::string GlobalMemory::describe(bool writing, const void* address, int bytes) const {
  std::string place = str(address);
  int64_t least = std::numeric_limits<int64_t>::max();
  for (size_t i = 0; i < buffers_.size(); ++i) {
    const auto size = static_cast<int64_t>(buffers_[i].bytes);
    const auto offset =
        static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) - buffers_[i].start);
    const int64_t distance = std::max({-offset, offset - size + 1, int64_t{0}});
    if (distance >= least) continue;
    least = distance;
    place = str("offset ", offset, " of buffer ", i, " (", size, " bytes)");
  }
  return str(writing ? "writes " : "reads ", bytes, " bytes at ", place);
}

uint8_t* GlobalMemory::check(bool writing, const void* address, int bytes, int alignment,
                             bool isEarly) const {
  const auto at = reinterpret_cast<uintptr_t>(address);
  const Buffer* buffer = find(at, bytes, writing);
  FUSER_EXPECT(buffer != nullptr, describe(writing, address, bytes),
               find(at, bytes, false) != nullptr ? ", which is read-only" : ", out of bounds");
  FUSER_EXPECT((at & (alignment - 1)) == 0, describe(writing, address, bytes),
               ", misaligned: the address must be a multiple of ", alignment);
  FUSER_EXPECT(!isEarly || (buffer->isSteady && !writing), describe(writing, address, bytes),
               " before it has waited for the kernel before");
  return buffer->written == nullptr ? nullptr : buffer->written + (at - buffer->start);
}

}  // namespace fuser::emulator
