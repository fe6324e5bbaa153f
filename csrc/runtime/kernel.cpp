#include "runtime/kernel.h"

#include <sched.h>

#include <atomic>
#include <chrono>
#include <future>
#include <limits>
#include <map>
#include <mutex>
#include <thread>

#include "runtime/backend.h"
#include "runtime/disk_cache.h"
#include "runtime/fork_guard.h"
#include "support/containers.h"
#include "support/error.h"
#include "support/options.h"

namespace fuser {
namespace {

using KernelPointer = std::shared_ptr<const Kernel>;

// How many kernels are kept in memory before those that no plan holds are dropped.
constexpr size_t kKeptKernels = 1024;

// Every kernel that the process has or is making. Never destroyed: threads may outlive main().
struct KernelTable {
  std::mutex mutex;
  std::map<std::pair<const Target*, std::string>, std::shared_future<KernelPointer>> kernels;
};

KernelTable& table() {
  static KernelTable* const instance = new KernelTable;
  return *instance;
}

bool isIdentifier(const std::string& name) {
  const auto allowed = [](unsigned char c) {
    return c < 128 && (std::isalnum(c) != 0 || c == '_');
  };
  return !name.empty() && std::ranges::all_of(name, allowed);
}

void checkSource(const KernelSource& source, const Device& device) {
  FUSER_ASSERT(isIdentifier(source.name), "a kernel's name must be an identifier");
  FUSER_ASSERT(source.threadsX > 0 && source.threadsY > 0 &&
                   int64_t{source.threadsX} * source.threadsY <= device.threadsPerBlock,
               source.name, " has ", source.threadsX, " x ", source.threadsY, " threads, but ",
               device.name, " allows ", device.threadsPerBlock);
  FUSER_ASSERT(source.clusterBlocks > 0 && source.clusterBlocks <= device.blocksPerCluster,
               source.name, " has clusters of ", source.clusterBlocks, " blocks, but ", device.name,
               " allows ", device.blocksPerCluster);
  FUSER_ASSERT(source.sharedBytes >= 0 && source.sharedBytes <= device.sharedBytesPerBlock,
               source.name, " has ", source.sharedBytes, " bytes of shared memory, but ",
               device.name, " allows ", device.sharedBytesPerBlock);
  FUSER_ASSERT(!source.isDependent || device.architecture >= kDependentLaunchArchitecture,
               source.name, " needs dependent launch, which ", device.name, " lacks");
}

KernelPointer makeKernel(const KernelSource& source, const Target& target) {
  const Backend& backend = target.kind == Target::Kind::Emulator ? kEmulatorBackend : kGpuBackend;
  const std::string key = str(backend.describe(target), '\n', source.key());
  if (const std::optional<std::string> binary = readCache(key)) {
    ++stats().diskHits;
    return backend.load(source, *binary, target);
  }
  const std::string binary = backend.compile(source, target);
  ++stats().compiles;
  writeCache(key, binary);
  return backend.load(source, binary, target);
}

// A GPU's kernels stay: a CUDA graph may have captured one, and it keeps no reference.
void dropUnusedKernels() {
  std::erase_if(table().kernels, [](const auto& entry) {
    const auto& [key, kernel] = entry;
    return key.first->kind != Target::Kind::Gpu &&
           kernel.wait_for(std::chrono::seconds(0)) == std::future_status::ready &&
           kernel.get().use_count() == 1;
  });
}

struct Job {
  const KernelSource* source;
  std::promise<KernelPointer> result;
};

void runJob(Job& job, const Target& target) {
  try {
    job.result.set_value(makeKernel(*job.source, target));
  } catch (...) {
    // Forgotten, since the cause may pass: memory is freed, or NVRTC is installed.
    const std::lock_guard lock(table().mutex);
    table().kernels.erase({&target, job.source->key()});
    job.result.set_exception(std::current_exception());
  }
}

int usableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
  return static_cast<int>(std::thread::hardware_concurrency());
}

void runJobs(std::vector<Job>& jobs, const Target& target) {
  std::atomic<size_t> next{0};
  const auto work = [&] {
    for (size_t i = next++; i < jobs.size(); i = next++) runJob(jobs[i], target);
  };
  std::vector<std::jthread> helpers;
  try {
    for (int i = 1; i < std::min(usableCores(), count(jobs)); ++i) helpers.emplace_back(work);
  } catch (const std::system_error& error) {
    debugPrint("cuda", [&] { return str("compiling on fewer threads: ", error.what()); });
  }
  work();
}

}  // namespace

std::string KernelSource::key() const {
  // A new field fails to build here until it is named.
  const auto& [kernel, text, x, y, cluster, shared, needed, suffix, dependent, wide] = *this;
  const auto slots = [](const auto& entry) { return str(entry.first, ':', entry.second); };
  return str(kernel, ' ', x, ' ', y, ' ', cluster, ' ', shared, " [",
             needed ? join(*needed) : "all", "] ", suffix, ' ', dependent, " [",
             join(wide, ", ", slots), "]\n", text);
}

std::vector<KernelPointer> compileKernels(std::span<const KernelSource> sources,
                                          const Target& target) {
  for (const KernelSource& source : sources) checkSource(source, target.device);

  const ForkGuard guard;
  std::vector<std::shared_future<KernelPointer>> futures;
  std::vector<Job> jobs;
  {
    const std::lock_guard lock(table().mutex);
    if (table().kernels.size() > kKeptKernels) dropUnusedKernels();
    for (const KernelSource& source : sources) {
      const auto [entry, isNew] = table().kernels.try_emplace({&target, source.key()});
      if (isNew) entry->second = jobs.emplace_back(Job{&source, {}}).result.get_future();
      futures.push_back(entry->second);
    }
  }
  runJobs(jobs, target);

  std::vector<KernelPointer> kernels;
  kernels.reserve(futures.size());
  for (const auto& future : futures) kernels.push_back(future.get());
  return kernels;
}

bool checkGrid(const Launch& launch, int clusterBlocks) {
  constexpr int64_t kMostBlocksY = 65535;
  FUSER_ASSERT(launch.blocksX >= 0 && launch.blocksX <= std::numeric_limits<int32_t>::max() &&
                   launch.blocksY >= 0 && launch.blocksY <= kMostBlocksY,
               "a grid of ", launch.blocksX, " x ", launch.blocksY,
               " blocks is past CUDA's limits");
  FUSER_ASSERT(clusterBlocks == 1 || launch.blocksX % clusterBlocks == 0, launch.blocksX,
               " blocks are no whole number of clusters of ", clusterBlocks);
  return launch.blocksX > 0 && launch.blocksY > 0;
}

}  // namespace fuser
