#include "runtime/system.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <ftw.h>
#include <link.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <system_error>

#include "support/error.h"
#include "support/options.h"

namespace fuser {

namespace fs = std::filesystem;

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::optional<std::string> File::readAll() const {
  std::string bytes;
  std::array<char, 16384> buffer{};
  while (true) {
    const ssize_t got = read(descriptor_, buffer.data(), buffer.size());
    if (got == 0) return bytes;
    if (got > 0) {
      bytes.append(buffer.data(), got);
    } else if (errno != EINTR) {
      return std::nullopt;
    }
  }
}

bool File::writeAll(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

TemporaryFolder::TemporaryFolder() {
  // dlopen takes a path that it has seen for the same library, so no name may ever come back.
  static std::atomic<int64_t> made{0};
  const std::string_view parent = environment("TMPDIR").empty() ? "/tmp" : environment("TMPDIR");
  std::string pattern = fs::absolute(parent) / str("torch_fuser-", made++, "-XXXXXX");
  if (mkdtemp(pattern.data()) == nullptr) {
    const std::string cause = lastSystemError();
    throw SetupError(
        str("cannot make a folder in ", parent, ": ", cause, ". Set TMPDIR to another."));
  }
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  // Not fs::remove_all: libtorch.so exports a copy of it that crashes, and may be linked first.
  const auto removeOne = [](const char* path, const struct stat*, int, FTW*) {
    return std::remove(path);
  };
  constexpr int kOpenFolders = 8;
  nftw(path_.c_str(), removeOne, kOpenFolders, FTW_DEPTH | FTW_PHYS);
}

fs::path TemporaryFolder::write(const std::string& name, std::string_view bytes) const {
  fs::path path = path_ / name;
  const File file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, S_IRWXU));
  if (!file || !file.writeAll(bytes)) {
    const std::string cause = lastSystemError();
    throw SetupError(str("cannot write ", path, ": ", cause, ". Set TMPDIR to another folder."));
  }
  return path;
}

std::string TemporaryFolder::read(const std::string& name) const {
  const fs::path path = path_ / name;
  std::optional<std::string> bytes = File(open(path.c_str(), O_RDONLY | O_CLOEXEC)).readAll();
  FUSER_REQUIRE(SetupError, bytes, "cannot read ", path);
  return std::move(*bytes);
}

std::string lastSystemError() { return std::generic_category().message(errno); }

std::vector<fs::path> loadedLibraries() {
  std::vector<fs::path> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* found) {
        static_cast<std::vector<fs::path>*>(found)->emplace_back(library->dlpi_name);
        return 0;
      },
      &paths);
  return paths;
}

void* findSymbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol != nullptr) return symbol;
  const char* cause = dlerror();
  throw SetupError(str("a library is too old or damaged: ", cause != nullptr ? cause : name));
}

std::optional<fs::path> findProgram(const std::string& name) {
  const auto runs = [](const fs::path& path) {
    std::error_code ignored;
    return fs::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
  };
  if (name.find('/') != std::string::npos) {
    return runs(name) ? std::optional(fs::absolute(name)) : std::nullopt;
  }
  std::istringstream folders{std::string(environment("PATH"))};
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (folder.starts_with('/') && runs(fs::path(folder) / name)) return fs::path(folder) / name;
  }
  return std::nullopt;
}

std::vector<char*> cStrings(const std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

bool runProgram(const std::vector<std::string>& command, const fs::path& log) {
  const std::vector<char*> arguments = cStrings(command);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, S_IRWXU);
  posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  // In a process group of its own, the child does not get the terminal's Ctrl-C. If it died of
  // that, a good kernel would be remembered as one that does not compile. One that arrives before
  // the child has left our group stays blocked.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t blocked;
  sigemptyset(&blocked);
  sigaddset(&blocked, SIGINT);
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);

  pid_t child = 0;
  const int error =
      posix_spawn(&child, arguments[0], &files, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  FUSER_REQUIRE(SetupError, error == 0, "cannot run ", command[0], ": ",
                std::generic_category().message(error));

  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    // A process that ignores SIGCHLD learns only that the child has ended. Silence is success.
    if (errno != EINTR) return fs::is_empty(log);
  }
  return WIFEXITED(status) && WEXITSTATUS(status) == 0;
}

}  // namespace fuser
