// The headers of codegen/device/, which cmake/embed.cmake joins and embeds at build time.
#pragma once

#include <string_view>

namespace fuser {

// What a compiler puts before each kernel's source.
struct Prelude {
  std::string_view text;
  std::string_view digest;  // the SHA-256 of the text, which stands for it in the cache's keys
};

extern const Prelude kGpuPrelude;
extern const Prelude kEmulatorPrelude;

}  // namespace fuser
