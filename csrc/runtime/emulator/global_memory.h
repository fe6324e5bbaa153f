// Checks a launch's accesses to the buffers that it was given.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "runtime/kernel.h"

namespace fuser::emulator {

// For each allocation that trackUnwritten was told of, by its address: 1 for each written byte.
using WrittenBytes = std::map<uintptr_t, std::vector<uint8_t>>;

class GlobalMemory {
 public:
  GlobalMemory(std::span<const MemoryRegion> regions, WrittenBytes& written);

  // Both throw a Finding, or allow the access. `isEarly` says that the kernel before may still run.
  void checkRead(const void* address, int bytes, int alignment, bool isEarly);
  void checkWrite(const void* address, int bytes, int alignment, bool isEarly);

 private:
  struct Buffer {
    uintptr_t start = 0;
    size_t bytes = 0;
    bool writable = false;
    bool isSteady = false;
    uint8_t* written = nullptr;  // null if all of it is
  };

  const Buffer* find(uintptr_t address, int bytes, bool writing) const;
  // "reads 4 bytes at offset 40 of buffer 2 (32 bytes)", by the nearest buffer.
  std::string describe(bool writing, const void* address, int bytes) const;
  // The marks of the accessed bytes, or null.
  uint8_t* check(bool writing, const void* address, int bytes, int alignment, bool isEarly) const;

  std::vector<Buffer> buffers_;
};

}  // namespace fuser::emulator
