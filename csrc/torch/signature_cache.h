// What has been worked out for each kind of call, up to a bound.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace fuser {

using CacheKey = std::vector<int64_t>;

template <class Entry>
class SignatureCache {
 public:
  // `make` returns the entry if there is none. It may wait for Python's lock, so it does not run
  // under ours, and two threads may both call it.
  template <class Make>
  std::shared_ptr<Entry> find(CacheKey key, const Make& make) {
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = entries_.find(key); found != entries_.end()) return found->second;
    }
    std::shared_ptr<Entry> entry = make();
    decltype(entries_) forgotten;  // dropping them may wait for that lock too
    const std::lock_guard lock(mutex_);
    if (entries_.size() >= kMostEntries) forgotten.swap(entries_);
    entries_.emplace(std::move(key), entry);
    return entry;
  }

 private:
  static constexpr size_t kMostEntries = 1024;

  std::mutex mutex_;
  std::map<CacheKey, std::shared_ptr<Entry>> entries_;
};

}  // namespace fuser
