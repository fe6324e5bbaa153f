// Serves a TorchScript file with fused kernels, without Python.
//
//   serve model.pt cuda
#include <ATen/ops/randn.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch_fuser/torch_fuser.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: serve MODEL DEVICE\n";
    return 2;
  }
  torch_fuser::enable();

  const c10::Device device(argv[2]);
  torch::jit::Module model = torch::jit::load(argv[1], device);
  const c10::InferenceMode inference;
  const at::Tensor input = at::randn({8, 64}, device);

  // PyTorch runs the first call op by op, to profile it, and optimizes the graph on the second.
  const at::Tensor eager = model.forward({input}).toTensor();
  const at::Tensor fused = model.forward({input}).toTensor();

  std::cout << "fused kernels launched: " << torch_fuser::launchCount() << "\n"
            << "largest difference from eager: " << fused.sub(eager).abs().max().item<double>()
            << "\n";
}
