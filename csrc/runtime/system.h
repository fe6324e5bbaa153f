// Small wrappers of the operating system's files, libraries and processes.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fuser {

// Owns a file descriptor, or holds -1.
class File {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  explicit operator bool() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }
  std::optional<std::string> readAll() const;
  bool writeAll(std::string_view bytes) const;

 private:
  int descriptor_;
};

// A new folder that only this user can enter, removed with its contents.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }
  // Both throw SetupError. The first returns the file's path.
  std::filesystem::path write(const std::string& name, std::string_view bytes) const;
  std::string read(const std::string& name) const;

 private:
  std::filesystem::path path_;
};

// The message for errno.
std::string lastSystemError();

// The paths of the shared libraries that this process has loaded.
std::vector<std::filesystem::path> loadedLibraries();

// Looks a function up in what dlopen returned, or throws SetupError.
void* findSymbol(void* library, const char* name);

template <class Function>
void bindSymbol(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(findSymbol(library, name));
}

// Where the shell would find the program.
std::optional<std::filesystem::path> findProgram(const std::string& name);

// Pointers into the words, and then a null one.
std::vector<char*> cStrings(const std::vector<std::string>& words);

// Runs a program, with no shell, and writes all it prints to `log`. Returns whether it succeeded.
bool runProgram(const std::vector<std::string>& command, const std::filesystem::path& log);

}  // namespace fuser
