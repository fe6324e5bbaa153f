// Takes three steps of a saved norm with no Python. Prints the last step's launches in forward and
// in backward, and how far its gradients are from those of the first, which is not fused.
#include <torch/csrc/autograd/autograd.h>
#include <torch/script.h>
#include <torch_fuser/torch_fuser.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const torch::Device device(argv[2]);
  torch::jit::Module norm = torch::jit::load(argv[1], device);
  const torch::Tensor x = torch::randn({6, 64}, device).requires_grad_();
  const torch::Tensor weight = torch::randn({64}, device).requires_grad_();
  const torch::Tensor gradient = torch::randn({6, 64}, device);

  torch_fuser::enable();
  std::vector<torch::Tensor> steps;
  int64_t forward = 0;
  int64_t backward = 0;
  for (int step = 0; step < 3; ++step) {
    const int64_t before = torch_fuser::launchCount();
    const torch::Tensor y = norm.forward({x, weight}).toTensor();
    forward = torch_fuser::launchCount() - before;
    const std::vector<torch::Tensor> found = torch::autograd::grad({y}, {x, weight}, {gradient});
    backward = torch_fuser::launchCount() - before - forward;
    steps.push_back(torch::cat({found[0].flatten(), found[1]}));
  }
  std::cout << forward << ' ' << backward << ' '
            << (steps.back() - steps.front()).abs().max().item<float>() << '\n';
}
