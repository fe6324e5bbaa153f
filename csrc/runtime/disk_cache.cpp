#include "runtime/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <iomanip>
#include <mutex>
#include <random>
#include <set>
#include <vector>

#include "runtime/system.h"
#include "support/options.h"
#include "support/text.h"

namespace fuser {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMagic = "torch_fuser kernel 1\n";
constexpr size_t kHexDigits = 16;
constexpr std::string_view kEntrySuffix = ".kernel";
constexpr std::string_view kPartSuffix = ".part";  // being written, or left by a killed process
constexpr int64_t kMiB = int64_t{1} << 20;
constexpr int64_t kLargestEntry = 256 * kMiB;

std::string hex(uint64_t value) {
  return str(std::hex, std::setw(kHexDigits), std::setfill('0'), value);
}

// FNV-1a. It guards against damage; the folder's permissions guard against people.
std::string checksum(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return hex(hash);
}

std::string entryName(std::string_view key) { return str(checksum(key), kEntrySuffix); }

bool isOurName(std::string_view name) {
  if (name.find_first_not_of("0123456789abcdef") != kHexDigits) return false;
  return name.substr(kHexDigits) == kEntrySuffix || name.substr(kHexDigits) == kPartSuffix;
}

bool isPrivate(const struct stat& status) {
  return status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

struct Bookkeeping {
  std::mutex mutex;
  std::set<std::string> warnings;
  std::set<std::string> used;  // the names of entries
  // How much this process may write before it measures the folder again.
  int64_t bytesUntilTrim = 0;
  std::string trimmedFolder;
};

Bookkeeping& bookkeeping() {
  static Bookkeeping* const books = new Bookkeeping;  // threads may outlive main()
  return *books;
}

void warnOnce(const std::string& message) {
  const std::lock_guard lock(bookkeeping().mutex);
  if (bookkeeping().warnings.insert(message).second) printWarning(message);
}

void warnOfFailedWrite(const std::string& folder) {
  const std::string cause = lastSystemError();
  warnOnce(str("cannot write to the kernel cache ", folder, " (", cause,
               "), so each process compiles anew. TORCH_FUSER_CACHE_DIR chooses another folder."));
}

void makeFolders(const fs::path& folder) {
  fs::path prefix;
  for (const fs::path& part : folder) mkdir((prefix /= part).c_str(), S_IRWXU);
}

// Entries are opened through this descriptor, so the folder that was checked is the one used.
int openPrivateFolder(const std::string& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  struct stat status{};
  if (descriptor < 0 || (fstat(descriptor, &status) == 0 && isPrivate(status))) return descriptor;
  close(descriptor);
  warnOnce(str("the kernel cache ", folder,
               " is not used, because another user can write to it and it holds code that we run. "
               "Make it yours alone (chmod go-w), or set TORCH_FUSER_CACHE_DIR."));
  errno = 0;
  return -1;
}

// Empty if there is no such file that we may trust. Reading it counts as its last use.
std::string readEntry(const std::string& name) {
  const File folder(openPrivateFolder(cacheFolder()));
  if (!folder) return "";
  // Without O_NONBLOCK, a pipe under this name would hang the process.
  const File file(
      openat(folder.descriptor(), name.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  struct stat status{};
  if (!file || fstat(file.descriptor(), &status) != 0 || !S_ISREG(status.st_mode) ||
      !isPrivate(status) || status.st_size > kLargestEntry) {
    return "";
  }
  futimens(file.descriptor(), nullptr);
  return file.readAll().value_or("");
}

void noteUse(std::string_view key) {
  const std::lock_guard lock(bookkeeping().mutex);
  bookkeeping().used.insert(entryName(key));
}

// The key that an entry claims to have, which decodeCacheEntry then checks.
std::string_view keyOf(std::string_view bytes) {
  if (bytes.size() < kMagic.size() + kHexDigits) return {};
  const std::string_view digits = bytes.substr(kMagic.size(), kHexDigits);
  size_t length = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), length, 16);
  return bytes.substr(kMagic.size() + kHexDigits, length);
}

struct Entry {
  fs::path path;
  int64_t bytes = 0;
  std::pair<int64_t, int64_t> lastUse;
};

std::vector<Entry> listEntries(const std::string& folder) {
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator file(folder, error), end; !error && file != end;
       file.increment(error)) {
    struct stat status{};
    if (!isOurName(file->path().filename().native())) continue;
    if (lstat(file->path().c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    entries.push_back(
        {file->path(), status.st_size, {status.st_mtim.tv_sec, status.st_mtim.tv_nsec}});
  }
  return entries;
}

// Measuring the folder costs a call for each entry. So a trim leaves an eighth of the limit free,
// and the next comes when this process has written that much.
void trimAfterWriting(const std::string& folder, int64_t written) {
  const int64_t limit = cacheLimitBytes();
  {
    const std::lock_guard lock(bookkeeping().mutex);
    Bookkeeping& books = bookkeeping();
    books.bytesUntilTrim = std::min(books.bytesUntilTrim, limit / 8) - written;
    if (books.bytesUntilTrim >= 0 && books.trimmedFolder == folder) return;
    books.bytesUntilTrim = limit / 8;
    books.trimmedFolder = folder;
  }
  std::vector<Entry> entries = listEntries(folder);
  std::ranges::sort(entries, std::greater{}, &Entry::lastUse);
  int64_t total = 0;
  for (const Entry& entry : entries) {
    total += entry.bytes;
    if (total > limit - limit / 8) unlink(entry.path.c_str());
  }
}

}  // namespace

std::string cacheFolder() {
  if (const auto chosen = environment("TORCH_FUSER_CACHE_DIR"); !chosen.empty()) {
    return std::string(chosen);
  }
  // The XDG specification says to ignore a relative path.
  if (const auto cache = environment("XDG_CACHE_HOME"); cache.starts_with('/')) {
    return str(cache, "/torch_fuser");
  }
  return environment("HOME").empty() ? "" : str(environment("HOME"), "/.cache/torch_fuser");
}

CacheUsage cacheUsage() {
  CacheUsage usage;
  for (const Entry& entry : listEntries(cacheFolder())) {
    usage.entries += entry.path.native().ends_with(kEntrySuffix) ? 1 : 0;
    usage.bytes += entry.bytes;
  }
  return usage;
}

int64_t cacheLimitBytes() {
  constexpr int kDefaultMiB = 1024;
  const std::string text(environment("TORCH_FUSER_CACHE_MB"));
  if (text.empty()) return kDefaultMiB * kMiB;
  uint32_t mebibytes = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), mebibytes);
  if (error == std::errc() && *end == '\0') return mebibytes * kMiB;
  warnOnce(str("TORCH_FUSER_CACHE_MB is '", text, "', not a whole number: using ", kDefaultMiB));
  return kDefaultMiB * kMiB;
}

void clearCache() {
  for (const Entry& entry : listEntries(cacheFolder())) unlink(entry.path.c_str());
}

std::optional<std::string> readCache(std::string_view key) {
  const std::string bytes = readEntry(entryName(key));
  const std::optional<std::string_view> binary = decodeCacheEntry(key, bytes);
  if (!binary) return std::nullopt;
  noteUse(key);
  return std::string(*binary);
}

void writeCache(std::string_view key, std::string_view binary) {
  const std::string path = cacheFolder();
  if (path.empty() || cacheLimitBytes() == 0) return;
  makeFolders(path);
  const File folder(openPrivateFolder(path));
  if (!folder) {
    if (errno != 0) warnOfFailedWrite(path);
    return;
  }
  // A reader sees the old file or the whole new one. No fsync: the checksum covers a power cut.
  std::random_device random;
  const std::string part = str(hex(uint64_t{random()} << 32 | random()), kPartSuffix);
  const std::string bytes = encodeCacheEntry(key, binary);
  const int at = folder.descriptor();
  const File file(
      openat(at, part.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (!file || !file.writeAll(bytes) ||
      renameat(at, part.c_str(), at, entryName(key).c_str()) != 0) {
    if (errno != ENOENT) warnOfFailedWrite(path);  // ENOENT: another process cleared the cache
    unlinkat(at, part.c_str(), 0);
    return;
  }
  noteUse(key);
  trimAfterWriting(path, static_cast<int64_t>(bytes.size()));
}

std::vector<std::string> exportUsedEntries() {
  std::set<std::string> names;
  {
    const std::lock_guard lock(bookkeeping().mutex);
    names = bookkeeping().used;
  }
  std::vector<std::string> entries;
  for (const std::string& name : names) {
    std::string bytes = readEntry(name);
    if (decodeCacheEntry(keyOf(bytes), bytes)) entries.push_back(std::move(bytes));
  }
  return entries;
}

bool importEntry(std::string_view bytes) {
  const std::optional<std::string_view> binary = decodeCacheEntry(keyOf(bytes), bytes);
  if (binary) writeCache(keyOf(bytes), *binary);
  return binary.has_value();
}

std::string encodeCacheEntry(std::string_view key, std::string_view binary) {
  return str(kMagic, hex(key.size()), key, checksum(binary), binary);
}

std::optional<std::string_view> decodeCacheEntry(std::string_view key, std::string_view bytes) {
  const std::string head = str(kMagic, hex(key.size()), key);
  if (!bytes.starts_with(head) || bytes.size() < head.size() + kHexDigits) return std::nullopt;
  const std::string_view binary = bytes.substr(head.size() + kHexDigits);
  if (bytes.substr(head.size(), kHexDigits) != checksum(binary)) return std::nullopt;
  return binary;
}

}  // namespace fuser
