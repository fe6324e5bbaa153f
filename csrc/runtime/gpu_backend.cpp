#include <optional>
#include <sstream>

#include "codegen/prelude.h"
#include "runtime/backend.h"
#include "runtime/driver.h"
#include "runtime/nvrtc.h"
#include "support/error.h"
#include "support/options.h"

namespace fuser {
namespace {

// A binary is a line with the registers and the spilled bytes, and then the CUBIN or PTX.
class GpuKernel final : public Kernel {
 public:
  GpuKernel(const KernelSource& source, const std::string& binary, const Target& target)
      : clusterBlocks_(source.clusterBlocks) {
    const size_t lineEnd = binary.find('\n');
    std::istringstream(binary.substr(0, lineEnd)) >> registers_ >> spillBytes_;
    if (target.kind == Target::Kind::Gpu) {
      function_.emplace(source, binary.substr(lineEnd + 1), target.ordinal);
    }
  }

  void launch(const Launch& launch) const override {
    FUSER_ASSERT(function_, "a kernel that was compiled offline cannot be launched");
    if (!checkGrid(launch, clusterBlocks_)) return;
    function_->launch(launch);
    stats().launches.fetch_add(1, std::memory_order_relaxed);
  }

  int registers() const override { return registers_; }
  int spillBytes() const override { return spillBytes_; }

 private:
  int clusterBlocks_;
  int registers_ = 0;
  int spillBytes_ = 0;
  std::optional<GpuFunction> function_;
};

std::string describe(const Target& target) {
  const NvrtcInfo nvrtc = nvrtcInfo();
  return str("NVRTC ", nvrtc.major, '.', nvrtc.minor, ' ', nvrtcOptions(target.device.architecture),
             ' ', kGpuPrelude.digest);
}

std::string compile(const KernelSource& source, const Target& target) {
  std::string unit(kGpuPrelude.text);
  for (const auto& [name, text] : kOptionalHeaders) {
    if (!source.headers || source.headers->contains(std::string(name))) unit += text;
  }
  unit += str("#line 1 \"", source.name, "\"\n", source.code);
  const Cubin cubin =
      compileCubin(source.name, unit, target.device.architecture, source.architectureSuffix);
  return str(cubin.registers, ' ', cubin.spillBytes, '\n', cubin.image);
}

std::shared_ptr<const Kernel> load(const KernelSource& source, const std::string& binary,
                                   const Target& target) {
  return std::make_shared<GpuKernel>(source, binary, target);
}

}  // namespace

const Backend kGpuBackend = {describe, compile, load};

}  // namespace fuser
