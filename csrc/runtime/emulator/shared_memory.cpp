#include "runtime/emulator/shared_memory.h"

#include <algorithm>
#include <span>

#include "runtime/emulator/finding.h"
#include "support/containers.h"
#include "support/device.h"

namespace fuser::emulator {
namespace {

// An address is kTag, the array's number, and the offset plus kOrigin. No process has such memory.
constexpr uint64_t kTag = uint64_t{0x5a} << 56;
constexpr int kOffsetBits = 40;
constexpr int64_t kOrigin = int64_t{1} << (kOffsetBits - 1);
constexpr int kMostStaticBytes = 48 * 1024;

char* arrayAddress(uint64_t array) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<char*>(kTag + (array << kOffsetBits) + kOrigin);
}

size_t arrayOf(const void* address) {
  return (reinterpret_cast<uint64_t>(address) - kTag) >> kOffsetBits;
}

int64_t offsetOf(const void* address) {
  return static_cast<int64_t>(reinterpret_cast<uint64_t>(address) % (2 * kOrigin)) - kOrigin;
}

std::string nameOf(int thread) { return thread >= 0 ? str("thread ", thread) : "another thread"; }

}  // namespace

SharedMemory::SharedMemory(int dynamicBytes, int limit) : limit_(limit) {
  arrays_.emplace_back(dynamicBytes);
}

bool SharedMemory::owns(const void* address) {
  return reinterpret_cast<uint64_t>(address) >> 56 == kTag >> 56;
}

char* SharedMemory::dynamicArray() { return arrayAddress(0); }
char* SharedMemory::staticArray(int number) { return arrayAddress(number + 1); }

void SharedMemory::addStaticArray(int bytes) {
  staticBytes_ += static_cast<int>(roundUp(bytes, 16));
  FUSER_EXPECT(staticBytes_ <= kMostStaticBytes && staticBytes_ + count(arrays_[0]) <= limit_,
               "needs too much shared memory: ", staticBytes_, " static and ", arrays_[0].size(),
               " dynamic bytes, where the limits are ", kMostStaticBytes, " static and ", limit_,
               " in all");
  arrays_.emplace_back(bytes);
}

void SharedMemory::read(int thread, void* value, const void* address, int bytes, int alignment) {
  auto* out = static_cast<uint8_t*>(value);
  for (Byte& byte : std::span(find("reads", address, bytes, alignment), bytes)) {
    FUSER_EXPECT(byte.writeEpoch >= firstEpoch_, describe("reads", address, bytes),
                 ", which are unwritten");
    FUSER_EXPECT(!byte.inFlight, describe("reads", address, bytes),
                 " before waiting for the asynchronous write to them");
    FUSER_EXPECT(isOver(byte.writeEpoch, byte.writer, thread) || byte.writer == kPeer,
                 describe("reads", address, bytes), " in a race with a write by ",
                 nameOf(byte.writer));
    const bool alone = isOver(byte.readEpoch, byte.reader, thread);
    byte.reader = alone ? static_cast<int16_t>(thread) : kSeveral;
    byte.readEpoch = epoch_;
    *out++ = byte.value;
  }
}

void SharedMemory::write(int thread, void* address, const void* value, int bytes, int alignment) {
  const auto* in = static_cast<const uint8_t*>(value);
  for (Byte& byte : std::span(find("writes", address, bytes, alignment), bytes)) {
    FUSER_EXPECT(!isInFlight(byte), describe("writes", address, bytes),
                 " before waiting for the asynchronous write to them");
    FUSER_EXPECT(isOver(byte.writeEpoch, byte.writer, thread), describe("writes", address, bytes),
                 " in a race with a write by ", nameOf(byte.writer));
    FUSER_EXPECT(isOver(byte.readEpoch, byte.reader, thread), describe("writes", address, bytes),
                 " in a race with a read by ", nameOf(byte.reader));
    byte.writer = static_cast<int16_t>(thread);
    byte.writeEpoch = epoch_;
    byte.inFlight = false;
    byte.value = *in++;
  }
}

void SharedMemory::cpAsync(int thread, void* address, const void* value, int bytes) {
  write(thread, address, value, bytes, bytes);
  for (Byte& byte : std::span(find("writes", address, bytes, bytes), bytes)) byte.inFlight = true;
}

void SharedMemory::finishCopy(int thread, void* address, int bytes) {
  for (Byte& byte : std::span(find("writes", address, bytes, bytes), bytes)) {
    byte.writer = static_cast<int16_t>(thread);
    byte.writeEpoch = epoch_;  // others need a barrier after the wait, not only after the start
    byte.inFlight = false;
  }
}

void SharedMemory::startDelivery(uint32_t settled, void* address, const void* value, int bytes) {
  const auto* in = static_cast<const uint8_t*>(value);
  settled = std::max(settled, firstEpoch_);
  for (Byte& byte : std::span(find("sends", address, bytes, bytes), bytes)) {
    FUSER_EXPECT(!isInFlight(byte) && byte.readEpoch < settled && byte.writeEpoch < settled,
                 describe("sends", address, bytes), " in a race with the peer's use of them");
    byte.writer = kPeer;
    byte.writeEpoch = epoch_;
    byte.inFlight = true;
    byte.value = *in++;
  }
}

void SharedMemory::finishDelivery(void* address, int bytes) {
  for (Byte& byte : std::span(find("sends", address, bytes, bytes), bytes)) byte.inFlight = false;
}

void SharedMemory::writeBox(void* address, std::span<const uint8_t> values) {
  Byte* byte = find("loads a box of", address, count(values), kSwizzleBytes);
  for (const uint8_t value : values)
    *byte++ = {.writeEpoch = epoch_, .inFlight = true, .value = value};
}

void SharedMemory::readBox(std::span<uint8_t> values, const void* address) {
  const Byte* byte = find("multiplies", address, count(values), 1);
  for (uint8_t& value : values) value = byte++->value;
}

bool SharedMemory::isOver(uint32_t epoch, int other, int thread) const {
  const int warp = thread / kWarpSize;
  return epoch < barrierEpoch_ || other == thread ||
         (other >= 0 && other / kWarpSize == warp && epoch < warpEpochs_[warp]);
}

SharedMemory::Byte* SharedMemory::find(const char* verb, const void* address, int bytes,
                                       int alignment) {
  FUSER_EXPECT(owns(address) && arrayOf(address) < arrays_.size(), verb, ' ', bytes, " bytes at ",
               address, ", out of bounds of shared memory");
  std::vector<Byte>& array = arrays_[arrayOf(address)];
  const int64_t offset = offsetOf(address);
  FUSER_EXPECT(offset >= 0 && offset + bytes <= count(array), describe(verb, address, bytes),
               ", out of bounds");
  FUSER_EXPECT((offset & (alignment - 1)) == 0, describe(verb, address, bytes),
               ", misaligned: the address must be a multiple of ", alignment);
  return &array[offset];
}

std::string SharedMemory::describe(const char* verb, const void* address, int bytes) const {
  const size_t array = arrayOf(address);
  return str(verb, ' ', bytes, " bytes at offset ", offsetOf(address), " of ",
             array == 0 ? "dynamic" : "static", " shared memory (", arrays_[array].size(),
             " bytes)");
}

}  // namespace fuser::emulator
