#include "runtime/emulator/host_compiler.h"

#include <filesystem>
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
  const TemporaryFolder folder;
  const fs::path unit =
      folder.write("kernel.cpp", str(kEmulatorPrelude.text, "#line 1 \"", source.name, "\"\n",
                                     source.code, "\nFUSER_ENTRY(", source.name, ")\n"));
  std::vector<std::string> command = {hostCompilerPath(), unit, "-o", folder.path() / "kernel.so"};
  appendAll(command, options());
  FUSER_REQUIRE(InternalError, runProgram(command, folder.path() / "log"), command[0],
                " could not compile ", source.name, ":\n", folder.read("log"));
  return folder.read("kernel.so");
}

}  // namespace fuser::emulator
