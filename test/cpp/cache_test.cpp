// The kernel caches, in memory and on disk, and the faults that they must survive.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <functional>
#include <thread>

#include "kernel_runner.h"
#include "runtime/disk_cache.h"
#include "runtime/system.h"
#include "support/error.h"
#include "support/options.h"

namespace fuser {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::Optional;
using testing::ThrowsMessage;

class Variable {
 public:
  Variable(const char* name, const std::string& value) : name_(name), old_(environment(name)) {
    setenv(name, value.c_str(), 1);
  }
  ~Variable() { old_.empty() ? unsetenv(name_) : setenv(name_, old_.c_str(), 1); }

 private:
  const char* name_;
  std::string old_;
};

// A kernel that no other test has compiled, and the number that it stores.
std::pair<KernelSource, int> newKernel() {
  static int made = 0;
  ++made;
  return {{.name = "k", .code = str("FUSER_KERNEL(1, 0) k(int* out) { store(out, ", made, "); }")},
          made};
}

bool works(const std::pair<KernelSource, int>& kernel) {
  std::vector<int> out(1);
  Arguments().out(out).run(kernel.first);
  return out[0] == kernel.second;
}

pid_t startChild(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child != 0) return child;
  alarm(120);  // a deadlock fails the test
  try {
    _exit(body() ? 0 : 1);
  } catch (...) {
    _exit(2);
  }
}

bool succeeds(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

std::string standardErrorOf(const std::function<void()>& action) {
  testing::internal::CaptureStderr();
  action();
  return testing::internal::GetCapturedStderr();
}

class Cache : public testing::Test {
 protected:
  fs::path onlyEntry() const {
    const std::vector<fs::path> files(fs::directory_iterator(folder), {});
    EXPECT_EQ(files.size(), 1U);
    return files.at(0);
  }

  // In a new process, whose memory lacks the kernel.
  static bool childGets(const std::pair<KernelSource, int>& kernel, int compiles, int diskHits) {
    return succeeds(startChild([&] {
      stats().compiles = stats().diskHits = 0;
      return works(kernel) && stats().compiles == compiles && stats().diskHits == diskHits;
    }));
  }

  TemporaryFolder home;
  fs::path folder = home.path() / "new" / "cache";
  Variable chosen{"TORCH_FUSER_CACHE_DIR", folder};
};

TEST_F(Cache, EqualSourcesCompileOnceAcrossThreads) {
  const auto a = newKernel(), b = newKernel();
  const std::vector<KernelSource> sources = {a.first, b.first, a.first};
  const int64_t before = stats().compiles;
  std::vector<std::jthread> threads;
  for (int i = 0; i < 8; ++i) {
    threads.emplace_back([&] {
      const auto kernels = compileKernels(sources, emulatorTarget());
      EXPECT_TRUE(kernels[0] == kernels[2] && kernels[0] != kernels[1]);
      for (int call = 0; call < 50; ++call) EXPECT_TRUE(works(a) && works(b));
    });
  }
  threads.clear();
  EXPECT_EQ(stats().compiles, before + 2);
}

TEST_F(Cache, TheKeyCoversEveryFieldOfASource) {
  const std::vector<KernelSource> sources = {{},
                                             {.name = "k"},
                                             {.code = "k"},
                                             {.threadsX = 2},
                                             {.threadsY = 2},
                                             {.clusterBlocks = 2},
                                             {.sharedBytes = 2},
                                             {.headers = std::set<std::string>()},
                                             {.headers = std::set<std::string>{"random.cuh"}},
                                             {.architectureSuffix = "a"},
                                             {.isDependent = true},
                                             {.wideParameters = {{0, 2}}},
                                             {.wideParameters = {{1, 2}}}};
  std::set<std::string> keys;
  for (const KernelSource& source : sources) keys.insert(source.key());
  EXPECT_EQ(keys.size(), sources.size());
}

TEST_F(Cache, ASecondProcessCompilesNothingUnlessTheEntryIsDamaged) {
  const auto kernel = newKernel();
  EXPECT_TRUE(childGets(kernel, 1, 0));
  EXPECT_TRUE(childGets(kernel, 0, 1));
  fs::resize_file(onlyEntry(), fs::file_size(onlyEntry()) / 2);
  EXPECT_TRUE(childGets(kernel, 1, 0));
  std::fstream(onlyEntry(), std::ios::in | std::ios::out).seekp(-900, std::ios::end) << "damage";
  EXPECT_TRUE(childGets(kernel, 1, 0));
  EXPECT_TRUE(childGets(kernel, 0, 1));
}

TEST_F(Cache, EachArchitectureHasItsOwnEntry) {
  const KernelSource source = newKernel().first;
  compileOne(source, offlineTarget("sm_80"));
  compileOne(source, offlineTarget("sm_90"));
  const int64_t before = stats().diskHits;
  EXPECT_GT(compileOne(source, offlineTarget("H100"))->registers(), 0);
  EXPECT_EQ(stats().diskHits, before + 1);
  EXPECT_EQ(cacheUsage().entries, 2);
}

TEST_F(Cache, EveryTruncationAndEveryChangedByteIsAMiss) {
  const std::string bytes = encodeCacheEntry("key", "binary");
  EXPECT_THAT(decodeCacheEntry("key", bytes), Optional(std::string_view("binary")));
  EXPECT_FALSE(decodeCacheEntry("ke", bytes));
  for (size_t i = 0; i < bytes.size(); ++i) {
    std::string changed = bytes;
    changed[i] ^= 1;
    EXPECT_FALSE(decodeCacheEntry("key", changed));
    EXPECT_FALSE(decodeCacheEntry("key", bytes.substr(0, i)));
  }
}

TEST_F(Cache, IsPrivateAndIsNotUsedIfOthersCanWrite) {
  writeCache("key", "binary");
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(onlyEntry()).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  fs::permissions(folder, fs::perms::group_write, fs::perm_options::add);
  EXPECT_THAT(standardErrorOf([] { EXPECT_FALSE(readCache("key")); }), HasSubstr("is not used"));
  EXPECT_EQ(standardErrorOf([] { writeCache("other", "binary"); }), "");  // it warns once
  fs::permissions(folder, fs::perms::owner_all);
  EXPECT_TRUE(readCache("key"));
  fs::permissions(onlyEntry(), fs::perms::others_write, fs::perm_options::add);
  EXPECT_FALSE(readCache("key"));
}

TEST_F(Cache, APipeOrAFolderInPlaceOfAnEntryIsAMiss) {
  writeCache("key", "binary");
  const fs::path entry = onlyEntry();
  fs::remove(entry);
  ASSERT_EQ(mkfifo(entry.c_str(), S_IRWXU), 0);
  EXPECT_FALSE(readCache("key"));
  fs::remove(entry);
  fs::create_directory(entry);
  EXPECT_THAT(standardErrorOf([] { writeCache("key", "binary"); }), HasSubstr("cannot write"));
  EXPECT_FALSE(readCache("key"));
}

TEST_F(Cache, AReadOnlyFolderIsStillRead) {
  writeCache("old", "binary");
  fs::permissions(folder, fs::perms::owner_write, fs::perm_options::remove);
  EXPECT_TRUE(succeeds(startChild([] {
    // Root may write anywhere, unless it gives up its capabilities.
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
    std::array<__user_cap_data_struct, 2> none{};
    syscall(SYS_capset, &header, none.data());
    const std::string warning = standardErrorOf([] { writeCache("new", "binary"); });
    return warning.find("Permission denied") != std::string::npos && readCache("old") &&
           !readCache("new") && works(newKernel());
  })));
  fs::permissions(folder, fs::perms::owner_all);
}

TEST_F(Cache, AFullDiskLeavesNoFileBehind) {
  EXPECT_TRUE(succeeds(startChild([] {
    // As on a full disk, a write stops partway and the next one fails.
    const rlimit limit{1000, 1000};
    std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &limit);
    const std::string warning = standardErrorOf([] { writeCache("key", std::string(5000, 'x')); });
    return warning.find("cannot write") != std::string::npos && !readCache("key");
  })));
  EXPECT_TRUE(fs::is_empty(folder));
}

TEST_F(Cache, AProcessKilledWhileWritingDoesNoHarm) {
  writeCache("key", "old");
  EXPECT_FALSE(succeeds(startChild([] {
    const rlimit limit{1000, 1000};
    std::signal(SIGXFSZ, [](int) { raise(SIGKILL); });
    setrlimit(RLIMIT_FSIZE, &limit);
    writeCache("key", std::string(5000, 'x'));
    return true;
  })));
  EXPECT_THAT(readCache("key"), Optional(std::string("old")));
  EXPECT_EQ(cacheUsage().entries, 1);
  EXPECT_GT(cacheUsage().bytes, 1000);
  clearCache();
  EXPECT_TRUE(fs::is_empty(folder));
}

TEST_F(Cache, EightProcessesFillItAtOnce) {
  const auto kernel = newKernel();
  const auto binary = [](int key) { return std::string(20000, static_cast<char>(key)); };
  std::vector<pid_t> children;
  for (int i = 0; i < 8; ++i) {
    children.push_back(startChild([&] {
      for (int key = 0; key < 30; ++key) {
        writeCache(str(key), binary(key));
        if (readCache(str(key)) != binary(key)) return false;
      }
      return works(kernel);
    }));
  }
  for (const pid_t child : children) EXPECT_TRUE(succeeds(child));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 31);
  EXPECT_TRUE(childGets(kernel, 0, 1));
}

TEST_F(Cache, DropsWhatWasUsedLongestAgoAndNoFileOfTheUsers) {
  const Variable limit("TORCH_FUSER_CACHE_MB", "1");
  writeCache("favorite", "binary");
  std::ofstream(folder / "notes.kernel") << "mine";
  for (int key = 0; key < 40; ++key) {
    writeCache(str(key), std::string(100000, 'x'));
    ASSERT_LE(cacheUsage().bytes, 1 << 20);
    ASSERT_TRUE(readCache("favorite"));
    std::this_thread::sleep_for(std::chrono::milliseconds(3));  // file times are coarse
  }
  EXPECT_TRUE(readCache("39"));
  EXPECT_FALSE(readCache("0"));
  clearCache();
  EXPECT_EQ(onlyEntry().filename(), "notes.kernel");
}

TEST_F(Cache, FindsItsFolderAndItsLimit) {
  const Variable unset("TORCH_FUSER_CACHE_DIR", ""), user("HOME", "/home/user");
  const Variable relative("XDG_CACHE_HOME", "cache"), limit("TORCH_FUSER_CACHE_MB", "1GB");
  EXPECT_EQ(cacheFolder(), "/home/user/.cache/torch_fuser");
  const Variable absolute("XDG_CACHE_HOME", "/cache");
  EXPECT_EQ(cacheFolder(), "/cache/torch_fuser");
  EXPECT_THAT(standardErrorOf([] { EXPECT_EQ(cacheLimitBytes(), 1 << 30); }), HasSubstr("'1GB'"));
}

TEST_F(Cache, AForkDuringACompileLeavesBothSidesWorking) {
  const auto busy = newKernel(), later = newKernel();
  const std::jthread compiler([&] { EXPECT_TRUE(works(busy)); });
  const std::jthread nvrtc([&] { compileOne(busy.first, offlineTarget("sm_90")); });
  std::this_thread::sleep_for(std::chrono::milliseconds(10));
  EXPECT_TRUE(succeeds(startChild([&] {
    return works(busy) && works(later) &&
           compileOne(later.first, offlineTarget("sm_90")) != nullptr;
  })));
  EXPECT_TRUE(works(later));
}

TEST_F(Cache, AFailedCompileReportsTheLineAndIsNotKept) {
  const KernelSource source{.name = "k", .code = "FUSER_KERNEL(1, 0) k() {\n  nonsense;\n}"};
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_THAT([&] { compileOne(source); }, ThrowsMessage<InternalError>(HasSubstr("k:2")));
    EXPECT_THAT([&] { compileOne(source, offlineTarget("sm_90")); },
                ThrowsMessage<InternalError>(HasSubstr("k(2)")));
  }
  EXPECT_EQ(cacheUsage().entries, 0);
  EXPECT_THROW(compileOne({.name = "k() {} int x"}), InternalError);
}

TEST_F(Cache, AMissingHostCompilerIsASetupErrorThatCanPass) {
  const auto kernel = newKernel();
  {
    const Variable path("PATH", home.path()), compiler("CXX", "");
    EXPECT_THAT([&] { works(kernel); }, ThrowsMessage<SetupError>(HasSubstr("Install g++")));
  }
  EXPECT_TRUE(works(kernel));
}

// A terminal sends Ctrl-C to the whole process group. Python notes it, and raises it later.
TEST_F(Cache, CtrlCReachesTheProgramAndSpoilsNoCompile) {
  const auto kernel = newKernel();
  EXPECT_TRUE(succeeds(startChild([&] {
    static std::atomic<int> received{0};
    if (setpgid(0, 0) != 0) return false;
    struct sigaction action{};
    action.sa_handler = [](int) { ++received; };
    sigaction(SIGINT, &action, nullptr);
    const std::jthread keyboard([](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        kill(-getpid(), SIGINT);
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
      }
    });
    compileOne(kernel.first, offlineTarget("sm_90"));
    struct sigaction after{};
    sigaction(SIGINT, nullptr, &after);
    return works(kernel) && received > 0 && after.sa_handler == action.sa_handler;
  })));
}

}  // namespace
}  // namespace fuser
