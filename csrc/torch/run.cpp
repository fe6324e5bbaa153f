#include "torch/run.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <unordered_map>

#include "support/containers.h"
#include "support/error.h"
#include "support/options.h"
#include "torch/declined.h"
#include "torch/dtypes.h"
#include "torch/interpreter.h"
#include "torch/reproducer.h"
#include "torch/tensors.h"
#include "torch/warning.h"

namespace fuser {
namespace {

void checkCount(std::string_view op, const char* noun, size_t expected, size_t given) {
  TORCH_CHECK(expected == given, op, ": the program takes ", expected, " ", noun,
              expected == 1 ? "" : "s", ", but ", given, given == 1 ? " was" : " were", " given");
}

bool fits(const at::Scalar& scalar, ValueKind kind) {
  if (kind == ValueKind::Bool) return scalar.isBoolean();
  return scalar.isIntegral(/*includeBool=*/false) ||
         (kind == ValueKind::Float && scalar.isFloatingPoint());
}

// The arguments as the runtime takes them, but for the tensors' addresses.
class Arguments {
 public:
  explicit Arguments(const ProgramCall& call) {
    for (const at::TensorList list : {call.written, call.tensors}) {
      for (const at::Tensor& tensor : list) {
        sources.push_back(&tensor);
        if (device.is_cpu()) device = tensor.device();
      }
    }
    const std::vector<Program::Input>& inputs = call.cached->program->scalars;
    for (int i = 0; i < count(inputs); ++i) {
      if (inputs[i].kind == ValueKind::Bool) scalars.emplace_back(call.scalars[i].toBool());
      if (inputs[i].kind == ValueKind::Int) scalars.emplace_back(call.scalars[i].toLong());
      if (inputs[i].kind == ValueKind::Float) scalars.emplace_back(call.scalars[i].toDouble());
    }
  }

  // Why a kernel on `device` cannot take one of the tensors, or nothing.
  std::string describeTensors(int writtenCount) {
    for (const at::Tensor* source : sources) {
      const std::optional<DType> dtype = toDType(source->scalar_type());
      const bool onHost = source->device() != device;
      if (!dtype) return fuser::str("tensor ", tensors.size(), " is ", source->scalar_type());
      if (source->layout() != c10::kStrided || source->is_nested()) {
        return fuser::str("tensor ", tensors.size(), " is not strided");
      }
      if (onHost && (!source->is_cpu() || source->dim() > 0 || count(tensors) < writtenCount)) {
        return fuser::str("tensor ", tensors.size(), " is on ", source->device(), ", not on ",
                          device);
      }
      tensors.push_back({.dtype = *dtype,
                         .sizes = {source->sizes().data(), source->sizes().size()},
                         .strides = {source->strides().data(), source->strides().size()},
                         .onHost = onHost});
    }
    return "";
  }

  Call toCall(const Target* target) const {
    return {.tensors = {tensors.data(), tensors.size()},
            .scalars = {scalars.data(), scalars.size()},
            .target = target};
  }

  c10::Device device = c10::kCPU;
  c10::SmallVector<const at::Tensor*, 16> sources;
  c10::SmallVector<TensorArgument, 16> tensors;
  c10::SmallVector<Number, 8> scalars;
};

c10::Device withOrdinal(c10::Device device) {
  if (!device.is_cuda() || device.has_index()) return device;
  return c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice();
}

// A program that names a device runs as kernels only there. Without tensors, it says where it runs.
bool settleDevice(const CachedProgram& cached, Arguments& arguments) {
  for (const std::string& name : cached.devices) {
    const c10::Device named(name);
    if (named.is_cuda()) at::globalContext().lazyInitDevice(c10::kCUDA);
    const bool isFree = arguments.device.is_cpu() && &name == cached.devices.data();
    if (isFree) arguments.device = withOrdinal(named);
    if (arguments.device != withOrdinal(named)) return false;
  }
  return true;
}

// Takes memory from PyTorch's allocator for the current device, without the dispatcher.
class TorchAllocator final : public Allocator {
 public:
  TorchAllocator(const ProgramCall& call, bool onGpu, bool& overwritesInput)
      : call_(call),
        overwritesInput_(overwritesInput),
        allocator_(onGpu ? at::detail::getCUDAHooks().getCUDADeviceAllocator()
                         : c10::GetCPUAllocator()),
        keys_(onGpu ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU) {
    results.reserve(call.cached->program->outputs.size());
  }

  void* result(DType dtype, std::span<const int64_t> sizes,
               std::span<const int64_t> strides) override {
    results.emplace_back(at::detail::empty_strided_generic({sizes.data(), sizes.size()},
                                                           {strides.data(), strides.size()},
                                                           allocator_, keys_, toScalarType(dtype)));
    return results.back().mutable_data_ptr();
  }

  void* resultOver(int position, DType dtype, std::span<const int64_t> sizes,
                   std::span<const int64_t> strides) override {
    const int index = position - count(call_.written);
    const bool isDonated = index >= 0 && index < count(call_.donated) && call_.donated[index];
    if (!isDonated || !ownsItsMemory(call_.tensors[index])) return result(dtype, sizes, strides);
    overwritesInput_ = true;
    results.push_back(at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(call_.tensors[index].storage()), keys_,
        c10::scalarTypeToTypeMeta(toScalarType(dtype))));
    results.back().unsafeGetTensorImpl()->set_sizes_and_strides(
        c10::IntArrayRef(sizes.data(), sizes.size()),
        c10::IntArrayRef(strides.data(), strides.size()));
    return results.back().mutable_data_ptr();
  }

  void* workspace(size_t bytes) override {
    workspace_ = allocator_->allocate(bytes);
    return workspace_.get();
  }

  std::vector<at::Tensor> results;

 private:
  // No view shares the storage, and it is not borrowed, as that of a NumPy array is.
  bool ownsItsMemory(const at::Tensor& tensor) const {
    const c10::Storage& storage = tensor.storage();
    return storage.use_count() == 1 && storage.nbytes() == tensor.nbytes() &&
           storage.data_ptr().get_deleter() == allocator_->raw_deleter();
  }

  const ProgramCall& call_;
  bool& overwritesInput_;
  c10::Allocator* allocator_;
  c10::DispatchKeySet keys_;
  c10::DataPtr workspace_;
};

void reportMissingSetup(std::string_view cause) {
  TORCH_CHECK(!strictEnabled(), "torch_fuser: ", cause);
  ++stats().fallbacks;
  static std::atomic<bool> hasWarned{false};
  if (hasWarned.exchange(true)) return;
  warn(str("torch_fuser cannot run kernels, so PyTorch runs every op: ", cause));
}

void reportFailure(CachedProgram& cached, const Call& call, const std::exception& error) {
  TORCH_CHECK(!strictEnabled(), "torch_fuser failed on this program: ", error.what(), "\n",
              cached.text.substr(0, 4000));
  ++stats().fallbacks;
  if (cached.hasWarned.exchange(true)) return;
  const std::string script = call.target ? saveReproducer(*cached.program, call) : "";
  warn(str("torch_fuser failed on a region, so PyTorch runs its ops. The cause: ", error.what(),
           script.empty() ? "" : "\nThis script reproduces the failure: ", script));
}

// Empty if the interpreter has to run the call. If that is because kernels decline it, `declined`
// says why.
std::optional<std::vector<at::Tensor>> runKernels(const ProgramCall& programCall,
                                                  std::string& declined) {
  CachedProgram& cached = *programCall.cached;
  const Program& program = *cached.program;
  Arguments arguments(programCall);
  const bool hasOneDevice = settleDevice(cached, arguments);
  const c10::Device device = arguments.device;
  if (!runsKernels(device)) {
    if (device.is_cuda()) reportMissingSetup(gpuRefusal(device.index()));
    return std::nullopt;
  }
  declined = hasOneDevice ? arguments.describeTensors(program.writtenCount)
                          : fuser::str("it names another device than ", device);
  if (cached.scatters && at::globalContext().deterministicAlgorithms())
    declined = "it scatters, and use_deterministic_algorithms is on";
  if (!declined.empty()) return std::nullopt;
  if (cached.hasFailedToLaunch) {
    ++stats().fallbacks;
    return std::nullopt;
  }
  std::vector<at::Tensor> alignedCopies;
  for (int i = 0; i < count(arguments.tensors); ++i) {
    const at::Tensor& source = *arguments.sources[i];
    TensorArgument& tensor = arguments.tensors[i];
    const bool isWritten = i < program.writtenCount;
    tensor.data =
        isWritten ? source.mutable_data_ptr() : const_cast<void*>(source.const_data_ptr());
    // CPU weights mapped from a safetensors file can start at any byte. On a GPU none can.
    if (source.is_cpu() && reinterpret_cast<uintptr_t>(tensor.data) % source.itemsize() != 0) {
      if (isWritten) {
        declined = fuser::str("tensor ", i, " is written to, and is not aligned");
        return std::nullopt;
      }
      const at::Tensor& copy = alignedCopies.emplace_back(source.clone());
      tensor.data = copy.mutable_data_ptr();
      tensor.strides = {copy.strides().data(), copy.strides().size()};
    }
  }

  const c10::DeviceGuard guard(device);
  Call call = arguments.toCall(nullptr);
  if (device.is_cuda()) {
    call.stream = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device).native_handle();
  }
  std::shared_ptr<const BoundPlan> plan;
  bool changesInputs = program.writtenCount > 0;
  try {
    call.target = device.is_cuda() ? &gpuTarget(device.index()) : &emulatorTarget();
    plan = cached.executable.prepare(call);
    TorchAllocator allocator(programCall, device.is_cuda(), changesInputs);
    plan->run(call, allocator);
    return std::move(allocator.results);
  } catch (const Unsupported& error) {
    declined = error.what();
  } catch (const c10::Error&) {  // out of memory
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const SetupError& error) {
    if (plan && changesInputs) throw;
    reportMissingSetup(error.what());
  } catch (const std::exception& error) {
    const bool isBadIndex = plan && dynamic_cast<const std::out_of_range*>(&error);
    TORCH_CHECK_INDEX(!isBadIndex, error.what());
    // Some writes may have happened, and the interpreter would repeat them.
    if (plan && changesInputs) throw;
    reportFailure(cached, call, error);
    if (plan) cached.hasFailedToLaunch = true;
  }
  return std::nullopt;
}

}  // namespace

ProgramCall::ProgramCall(std::string_view op, std::string_view text, at::TensorList writtenTensors,
                         at::TensorList otherTensors, c10::ArrayRef<at::Scalar> numbers)
    : written(writtenTensors), tensors(otherTensors), scalars(numbers) {
  try {
    cached =
        findProgram(text, toDType(c10::get_default_dtype_as_scalartype()).value_or(DType::Float));
  } catch (const UserError& error) {
    TORCH_CHECK(false, op, ": in the program, ", error.what());
  }
  const Program& program = *cached->program;
  TORCH_CHECK(program.writtenCount == 0 || op != "fuser::run", op,
              ": the program has written tensors, so call fuser::run_");
  checkCount(op, "written tensor", program.writtenCount, written.size());
  checkCount(op, "tensor", program.tensors.size() - program.writtenCount, tensors.size());
  checkCount(op, "scalar", program.scalars.size(), scalars.size());
  for (size_t i = 0; i < written.size(); ++i) {
    TORCH_CHECK(written[i].defined(), op, ": written[", i, "] is None");
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    TORCH_CHECK(tensors[i].defined(), op, ": tensors[", i, "] is None");
  }
  for (size_t i = 0; i < scalars.size(); ++i) {
    TORCH_CHECK(fits(scalars[i], program.scalars[i].kind), op, ": scalars[", i,
                "] must be of type ", toString(program.scalars[i].kind), ", but is a ",
                scalars[i].type());
  }
}

bool runsKernels(c10::Device device) {
  if (device.is_cuda()) return gpuRefusal(withOrdinal(device).index()).empty();
  return device.is_cpu() && emulationEnabled();
}

bool kernelsTake(const ProgramCall& call) {
  Arguments arguments(call);
  return std::ranges::all_of(arguments.sources,
                             [](const at::Tensor* each) { return isPlain(*each); }) &&
         settleDevice(*call.cached, arguments) && runsKernels(arguments.device) &&
         arguments.describeTensors(count(call.written)).empty();
}

std::vector<at::Tensor> runProgram(const ProgramCall& call) {
  std::string declined;
  if (auto results = runKernels(call, declined)) return std::move(*results);
  // First, so that a call that is simply invalid raises eager's error.
  std::vector<at::Tensor> results =
      interpret(*call.cached->program, call.written, call.tensors, call.scalars);
  if (!declined.empty()) reportDeclined(call.cached->text, declined);
  return results;
}

std::vector<KernelReport> explainCall(std::string_view text, at::TensorList written,
                                      at::TensorList tensors, c10::ArrayRef<at::Scalar> scalars,
                                      const Target& target) {
  const ProgramCall call("explain", text, written, tensors, scalars);
  Arguments arguments(call);
  const std::string refusal = arguments.describeTensors(count(written));
  FUSER_SUPPORTED(refusal.empty(), refusal);
  // Made-up addresses, with the alignment and the overlaps of the real ones.
  constexpr int kStorageBits = 42;
  std::unordered_map<const void*, uintptr_t> storages;
  for (int i = 0; i < count(arguments.tensors); ++i) {
    const at::Tensor& source = *arguments.sources[i];
    if (arguments.tensors[i].onHost) {  // its value is read while planning
      arguments.tensors[i].data = const_cast<void*>(source.const_data_ptr());
      continue;
    }
    const uintptr_t next = (storages.size() + 1) << kStorageBits;
    const uintptr_t base =
        storages.try_emplace(source.storage().unsafeGetStorageImpl(), next).first->second;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    arguments.tensors[i].data =
        reinterpret_cast<void*>(base + source.storage_offset() * source.itemsize());
  }
  return call.cached->executable
      .prepare(arguments.toCall(&target), Executable::Occasion::Precompile)
      ->report();
}

}  // namespace fuser
