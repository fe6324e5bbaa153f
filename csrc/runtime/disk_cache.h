// Compiled kernels and graphs on disk, shared by all of a user's processes. Nothing here fails: an
// entry that cannot be read is a miss, and one that cannot be written is compiled again by the next
// process.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fuser {

// TORCH_FUSER_CACHE_DIR, or torch_fuser under the XDG cache folder. Empty if there is no home.
std::string cacheFolder();

struct CacheUsage {
  int64_t entries = 0;
  int64_t bytes = 0;
};
CacheUsage cacheUsage();
// TORCH_FUSER_CACHE_MB, or 1 GiB. Past it, the entries that were used longest ago are removed.
int64_t cacheLimitBytes();
// Removes the entries, and no other file in the folder.
void clearCache();

std::optional<std::string> readCache(std::string_view key);
void writeCache(std::string_view key, std::string_view binary);

// The files of the entries that this process has read or written, to take to another machine.
std::vector<std::string> exportUsedEntries();
// Adds one of those to the cache. Returns false, and adds nothing, if it is damaged.
bool importEntry(std::string_view bytes);

// The bytes of an entry's file. It holds its whole key, so two keys with one hash do no harm.
std::string encodeCacheEntry(std::string_view key, std::string_view binary);
// The binary, if the bytes are a whole and undamaged entry for this key.
std::optional<std::string_view> decodeCacheEntry(std::string_view key, std::string_view bytes);

}  // namespace fuser
