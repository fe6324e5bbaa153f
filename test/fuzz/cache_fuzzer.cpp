// Whatever an entry's file holds, the cache gives a miss or the very bytes that were written.
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <string>

#include "runtime/disk_cache.h"
#include "runtime/system.h"
#include "support/error.h"

namespace fuser {
namespace {

constexpr std::string_view kKey = "key";

std::optional<std::string> readAsEntry(std::string_view bytes) {
  static const TemporaryFolder folder;
  static const std::string name = [] {
    setenv("TORCH_FUSER_CACHE_DIR", folder.path().c_str(), 1);
    writeCache(kKey, "");
    return std::filesystem::directory_iterator(folder.path())->path().filename();
  }();
  folder.write(name, bytes);
  return readCache(kKey);
}

std::optional<std::string> readWellFormed(std::string_view bytes) {
  std::optional<std::string> binary = readAsEntry(bytes);
  FUSER_ASSERT(!binary || encodeCacheEntry(kKey, *binary) == bytes,
               "a malformed entry was accepted");
  return binary;
}

void check(std::string_view input) {
  readWellFormed(input);
  // Random bytes seldom pass the checksum, so the input also damages a good entry: its first two
  // bytes say where to cut and how much, and the rest is pasted in.
  if (input.size() < 2) return;
  const std::string good = encodeCacheEntry(kKey, input);
  std::string damaged = good;
  damaged.replace(static_cast<uint8_t>(input[0]) % good.size(), static_cast<uint8_t>(input[1]),
                  input.substr(2));
  const std::optional<std::string> binary = readWellFormed(damaged);
  // libFuzzer learns checksums from comparisons, so with another head this may be a sound entry.
  if (!damaged.starts_with(good.substr(0, good.size() - input.size()))) return;
  FUSER_ASSERT(damaged == good ? binary == input : !binary, "damage went unnoticed");
}

}  // namespace
}  // namespace fuser

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  fuser::check({reinterpret_cast<const char*>(data), size});
  return 0;
}
