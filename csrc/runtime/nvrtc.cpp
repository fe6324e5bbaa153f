#include "runtime/nvrtc.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/system.h"
#include "support/containers.h"
#include "support/device.h"
#include "support/error.h"
#include "support/options.h"

namespace fuser {
namespace {

namespace fs = std::filesystem;

// The part of nvrtc.h that we use. Each function returns 0 on success.
struct Nvrtc {
  using Program = void*;
  int (*version)(int* major, int* minor);
  const char* (*getErrorString)(int result);
  int (*getNumSupportedArchs)(int* count);
  int (*getSupportedArchs)(int* architectures);
  int (*createProgram)(Program*, const char* source, const char* name, int headerCount,
                       const char* const* headers, const char* const* headerNames);
  int (*destroyProgram)(Program*);
  int (*compileProgram)(Program, int optionCount, const char* const* options);
  int (*getProgramLogSize)(Program, size_t* size);
  int (*getProgramLog)(Program, char* log);
  int (*getCubinSize)(Program, size_t* size);
  int (*getCubin)(Program, char* cubin);
  int (*getPtxSize)(Program, size_t* size);
  int (*getPtx)(Program, char* ptx);

  NvrtcInfo info;
  std::vector<int> architectures;

  bool isAtLeast(int major, int minor) const {
    return std::pair(info.major, info.minor) >= std::pair(major, minor);
  }
};

bool isNamed(const fs::path& path, std::string_view prefix) {
  return path.filename().native().starts_with(prefix);
}

// In order of preference. PyTorch's own copy comes first, as it suits the driver that PyTorch runs
// on.
std::vector<fs::path> candidates() {
  if (const auto chosen = environment("TORCH_FUSER_NVRTC"); !chosen.empty()) return {chosen};

  std::vector<fs::path> paths;
  std::vector<fs::path> folders;
  for (const fs::path& library : loadedLibraries()) {
    if (isNamed(library, "libnvrtc.so")) paths.push_back(library);
    if (isNamed(library, "libc10.so")) {  // in site-packages/torch/lib
      const fs::path packages =
          library.lexically_normal().parent_path().parent_path().parent_path();
      appendAll(folders, std::vector{packages / "nvidia/cu13/lib",
                                     packages / "nvidia/cuda_nvrtc/lib", library.parent_path()});
    }
  }
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (!environment(variable).empty())
      folders.push_back(fs::path(environment(variable)) / "lib64");
  }
  folders.emplace_back();  // the loader's own search
  folders.emplace_back("/usr/local/cuda/lib64");
  for (const fs::path& folder : folders) {
    for (const char* name : {"libnvrtc.so.13", "libnvrtc.so.12"})
      appendUnique(paths, folder / name);
  }
  return paths;
}

Nvrtc bind(void* library) {
  Nvrtc api{};
  bindSymbol(library, "nvrtcVersion", api.version);
  bindSymbol(library, "nvrtcGetErrorString", api.getErrorString);
  bindSymbol(library, "nvrtcGetNumSupportedArchs", api.getNumSupportedArchs);
  bindSymbol(library, "nvrtcGetSupportedArchs", api.getSupportedArchs);
  bindSymbol(library, "nvrtcCreateProgram", api.createProgram);
  bindSymbol(library, "nvrtcDestroyProgram", api.destroyProgram);
  bindSymbol(library, "nvrtcCompileProgram", api.compileProgram);
  bindSymbol(library, "nvrtcGetProgramLogSize", api.getProgramLogSize);
  bindSymbol(library, "nvrtcGetProgramLog", api.getProgramLog);
  bindSymbol(library, "nvrtcGetCUBINSize", api.getCubinSize);
  bindSymbol(library, "nvrtcGetCUBIN", api.getCubin);
  bindSymbol(library, "nvrtcGetPTXSize", api.getPtxSize);
  bindSymbol(library, "nvrtcGetPTX", api.getPtx);

  api.version(&api.info.major, &api.info.minor);
  int count = 0;
  api.getNumSupportedArchs(&count);
  api.architectures.resize(count);
  api.getSupportedArchs(api.architectures.data());

  Dl_info found{};
  dladdr(reinterpret_cast<void*>(api.version), &found);
  api.info.path = found.dli_fname;
  // NVRTC opens this by its bare name, which the loader finds in a pip package only once it is
  // loaded.
  const std::string builtins = str("libnvrtc-builtins.so.", api.info.major, '.', api.info.minor);
  dlopen(fs::path(api.info.path).replace_filename(builtins).c_str(), RTLD_NOW | RTLD_LOCAL);
  return api;
}

Nvrtc findNvrtc() {
  std::string tried;
  for (const fs::path& path : candidates()) {
    if (void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return bind(library);
    tried += str("\n  ", dlerror());
  }
  throw SetupError(
      str("NVRTC, which compiles the kernels, was not found. Looked for:", tried,
          "\nInstall it with `pip install nvidia-cuda-nvrtc` (CUDA 13) or `pip install "
          "nvidia-cuda-nvrtc-cu12`, set CUDA_HOME to a CUDA Toolkit, or set "
          "TORCH_FUSER_NVRTC to the library's path."));
}

const Nvrtc& nvrtc() {
  static const Nvrtc* const api = new Nvrtc(findNvrtc());
  return *api;
}

// "sm_90" for machine code. For a GPU that NVRTC does not know, "compute_90" or the like: the
// newest PTX that the GPU can run, which its driver compiles.
std::string targetName(const Nvrtc& api, int architecture) {
  if (contains(api.architectures, architecture)) return str("sm_", architecture);
  int nearest = 0;
  for (const int known : api.architectures) {
    if (known < architecture) nearest = std::max(nearest, known);
  }
  const std::string version = str("NVRTC ", api.info.major, '.', api.info.minor);
  FUSER_REQUIRE(SetupError, nearest >= kOldestArchitecture, version, " at ", api.info.path,
                " cannot compile for sm_", architecture, ", only for ", join(api.architectures),
                ". Install a PyTorch or an NVRTC that is built for this GPU.");
  printWarningOnce(str(version, " does not know sm_", architecture,
                       ", so the driver compiles each kernel from PTX for sm_", nearest));
  return str("compute_", nearest);
}

std::vector<std::string> options(int architecture, const std::string& suffix = "") {
  const Nvrtc& api = nvrtc();
  std::vector<std::string> words = {"--gpu-architecture=" + targetName(api, architecture) + suffix,
                                    "--std=c++17", "--fmad=false", "--ptxas-options=-v"};
  // Leaves out declarations of textures and the runtime API, which are slow to read.
  if (api.isAtLeast(12, 4)) words.emplace_back("--minimal");
  // NVRTC's own cache would start the driver, and a hit in it has no report of registers.
  if (api.isAtLeast(12, 9)) words.emplace_back("--no-cache");
  return words;
}

// The greatest number that stands before the words: 40 for "Used 40 registers".
int numberBefore(const std::string& log, std::string_view words) {
  int greatest = 0;
  for (size_t at = log.find(words); at != std::string::npos; at = log.find(words, at + 1)) {
    const size_t start = log.find_last_not_of("0123456789", at - 1) + 1;
    greatest = std::max(greatest, static_cast<int>(std::strtol(&log[start], nullptr, 10)));
  }
  return greatest;
}

// For the length of its first compile, NVRTC installs signal handlers that end the process, and
// then it puts the old ones back without their flags. It leaves an ignored SIGINT alone. So the
// first compile is one that fails at once, with SIGINT ignored.
void getPastSignalHandlers(const Nvrtc& api) {
  constexpr std::array kSignals = {SIGINT, SIGTERM, SIGXFSZ};
  std::array<struct sigaction, kSignals.size()> actions{};
  Nvrtc::Program program = nullptr;
  if (api.createProgram(&program, "#error", "first", 0, nullptr, nullptr) != 0) return;
  for (int i = 0; i < count(kSignals); ++i) sigaction(kSignals[i], nullptr, &actions[i]);
  std::signal(SIGINT, SIG_IGN);
  const std::vector<std::string> words = options(api.architectures.back());
  api.compileProgram(program, count(words), cStrings(words).data());
  for (int i = 0; i < count(kSignals); ++i) sigaction(kSignals[i], &actions[i], nullptr);
  api.destroyProgram(&program);
}

}  // namespace

NvrtcInfo nvrtcInfo() { return nvrtc().info; }

std::string nvrtcOptions(int architecture) { return join(options(architecture), " "); }

Cubin compileCubin(const std::string& name, const std::string& source, int architecture,
                   const std::string& suffix) {
  const Nvrtc& api = nvrtc();
  const std::vector<std::string> words = options(architecture, suffix);
  static std::once_flag first;
  std::call_once(first, getPastSignalHandlers, api);

  std::string log;
  const auto check = [&](int result) {
    FUSER_REQUIRE(InternalError, result == 0, "NVRTC could not compile ", name, ": ",
                  api.getErrorString(result), '\n', log.c_str());
  };
  Nvrtc::Program program = nullptr;
  check(api.createProgram(&program, source.c_str(), name.c_str(), 0, nullptr, nullptr));
  const std::unique_ptr<Nvrtc::Program, int (*)(Nvrtc::Program*)> owner(&program,
                                                                        api.destroyProgram);
  const int result = api.compileProgram(program, count(words), cStrings(words).data());

  size_t size = 0;
  check(api.getProgramLogSize(program, &size));
  log.resize(size);
  check(api.getProgramLog(program, log.data()));
  check(result);

  Cubin cubin{.registers = numberBefore(log, " registers"),
              .spillBytes = numberBefore(log, " bytes spill stores")};
  const bool isPtx = !contains(api.architectures, architecture);
  check((isPtx ? api.getPtxSize : api.getCubinSize)(program, &size));
  cubin.image.resize(size);
  check((isPtx ? api.getPtx : api.getCubin)(program, cubin.image.data()));
  return cubin;
}

}  // namespace fuser
