#include "runtime/emulator/host_compiler.h"

#include <filesystem>
#include <map>
#include <mutex>
#include <vector>

#include "codegen/prelude.h"
#include "runtime/system.h"
#include "support/containers.h"
#include "support/error.h"
#include "support/options.h"

namespace fuser::emulator {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> options() {
  return {
      "-std=c++17", "-O0", "-w",
      // Arithmetic and memory as on a GPU.
      "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno",
      // A library with one symbol and no dependencies. libm is found in the process that loads it.
      "-shared", "-fPIC", "-nostdlib", "-nostdinc", "-fvisibility=hidden", "-fno-exceptions",
      "-fno-rtti", "-fno-asynchronous-unwind-tables", "-fno-stack-protector", "-s", "-pipe"};
}

bool runCompiler(const std::string& compiler, const std::vector<std::string>& arguments,
                 const TemporaryFolder& folder) {
  std::vector<std::string> command = {compiler};
  appendAll(command, options());
  appendAll(command, arguments);
  return runProgram(command, folder.path() / "log");
}

// GCC's precompiled form of the prelude, or nothing. It takes a quarter off each compile, and costs
// about two, so it is made only for a process that has compiled a few kernels.
std::string_view precompiledPrelude(const std::string& compiler) {
  constexpr int kCompilesBefore = 4;
  struct State {
    int compiles = 0;
    std::string bytes;
  };
  static std::mutex mutex;
  static auto* const states = new std::map<std::string, State>;
  const std::lock_guard lock(mutex);
  State& state = (*states)[compiler];
  if (state.compiles++ == kCompilesBefore) {
    const TemporaryFolder folder;
    const fs::path header = folder.write("prelude.h", kEmulatorPrelude.text);
    if (runCompiler(compiler, {"-c", "-x", "c++-header", header, "-o", folder.path() / "gch"},
                    folder)) {
      state.bytes = folder.read("gch");
    }
  }
  // Clang's is valid only beside the very file that it was made from.
  return state.bytes.starts_with("gpch") ? std::string_view(state.bytes) : std::string_view();
}

}  // namespace

std::string hostCompilerPath() {
  std::vector<std::string> names = {"g++", "clang++", "c++"};
  if (!environment("CXX").empty()) names.emplace(names.begin(), environment("CXX"));
  for (const std::string& name : names) {
    if (const std::optional<fs::path> path = findProgram(name)) return *path;
  }
  throw SetupError(str("the emulator needs a C++ compiler, and none of ", join(names),
                       " is on PATH. Install g++, or set CXX."));
}

std::string describeHostCompiler() {
  const fs::path path = fs::canonical(hostCompilerPath());
  return str(path, ' ', fs::file_size(path), ' ', join(options(), " "));
}

std::string compileForHost(const KernelSource& source) {
  const std::string compiler = hostCompilerPath();
  const TemporaryFolder folder;
  const fs::path unit = folder.write(
      "kernel.cpp",
      str("#line 1 \"", source.name, "\"\n", source.code, "\nFUSER_ENTRY(", source.name, ")\n"));
  std::vector<std::string> arguments = {"-include",
                                        folder.write("prelude.h", kEmulatorPrelude.text), unit,
                                        "-o", folder.path() / "kernel.so"};
  if (const std::string_view precompiled = precompiledPrelude(compiler); !precompiled.empty()) {
    folder.write("prelude.h.gch", precompiled);
    arguments.emplace_back("-fno-use-linker-plugin");  // GCC's too: the linker starts sooner
  }
  FUSER_REQUIRE(InternalError, runCompiler(compiler, arguments, folder), compiler,
                " could not compile ", source.name, ":\n", folder.read("log"));
  return folder.read("kernel.so");
}

}  // namespace fuser::emulator
