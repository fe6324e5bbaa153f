// The headers of codegen/device/, which cmake/embed.cmake joins and embeds at build time.
#pragma once

#include <span>
#include <string_view>

namespace fuser {

// What a compiler puts before each kernel's source.
struct Prelude {
  std::string_view text;
  std::string_view digest;  // the SHA-256 of all headers, which stands for them in cache keys
};

struct DeviceHeader {
  std::string_view name;
  std::string_view text;
};

// NVRTC parses an optional header only for a kernel that needs it. The emulator's prelude is
// precompiled, so it has them all.
extern const Prelude kGpuPrelude;
extern const Prelude kEmulatorPrelude;
extern const std::span<const DeviceHeader> kOptionalHeaders;  // each after those that it needs

}  // namespace fuser
