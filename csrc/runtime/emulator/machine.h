// Runs a kernel's threads on the host, one cluster at a time, and checks what they do.
#pragma once

#include "codegen/device/emulator_calls.h"
#include "runtime/emulator/global_memory.h"
#include "runtime/kernel.h"

namespace fuser::emulator {

// Throws InternalError for a broken kernel, and std::out_of_range for a failed checkIndex. Only one
// thread of the process may be in here at a time.
void runGrid(const KernelSource& kernel, const EmulatedEntry& entry, const Device& device,
             const Launch& launch, WrittenBytes& written);

}  // namespace fuser::emulator
