// The ops that autograd calls for the table's ops, but that the table lacks. While recording, each
// is written in ops that it has.
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/nll_loss_backward.h>
#include <ATen/ops/nll_loss_forward.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include <limits>

#include "support/error.h"
#include "torch/autograd/recorder.h"

namespace fuser {
namespace {

using at::Tensor;

// ---- Lists of views

std::vector<Tensor> splitWithSizes(const Tensor& self, c10::IntArrayRef sizes, int64_t dim) {
  std::vector<Tensor> pieces;
  int64_t start = 0;
  for (const int64_t size : sizes) {
    pieces.push_back(self.narrow(dim, start, size));
    start += size;
  }
  FUSER_SUPPORTED(start == self.size(dim), "the pieces do not cover the tensor");
  return pieces;
}

std::vector<Tensor> split(const Tensor& self, int64_t size, int64_t dim) {
  const int64_t extent = self.size(dim);
  FUSER_SUPPORTED(size > 0 && extent > 0, "a piece is empty");
  std::vector<int64_t> sizes(extent / size, size);
  if (extent % size != 0) sizes.push_back(extent % size);
  return splitWithSizes(self, sizes, dim);
}

std::vector<Tensor> unbind(const Tensor& self, int64_t dim) {
  std::vector<Tensor> pieces;
  for (int64_t index = 0; index < self.size(dim); ++index) {
    pieces.push_back(self.select(dim, index));
  }
  return pieces;
}

// ---- Activations

Tensor gluBackward(const Tensor& gradient, const Tensor& self, int64_t dim) {
  const std::vector<Tensor> halves = split(self, self.size(dim) / 2, dim);
  const Tensor gate = halves[1].sigmoid();
  return at::cat({gradient.mul(gate), at::sigmoid_backward(gradient.mul(halves[0]), gate)}, dim);
}

// The second result is a buffer for the CPU's backward, which the one below does not read.
std::tuple<Tensor, Tensor> logSigmoidForward(const Tensor& self) {
  return {self.clamp_max(0).sub(self.abs().neg().exp().log1p()), self.new_zeros({0})};
}

Tensor logSigmoidBackward(const Tensor& gradient, const Tensor& self, const Tensor& /*buffer*/) {
  return gradient.mul(self.neg().sigmoid());
}

Tensor shrinkBackward(const Tensor& gradient, const Tensor& self, const at::Scalar& width) {
  return gradient.masked_fill(self.abs().le(width), 0);
}

std::tuple<Tensor, Tensor> preluBackward(const Tensor& gradient, const Tensor& self,
                                         const Tensor& weight) {
  const Tensor isPositive = self.gt(0);
  return {at::where(isPositive, gradient, gradient.mul(weight)),
          gradient.mul(self).masked_fill(isPositive, 0)};
}

Tensor logitBackward(const Tensor& gradient, const Tensor& self, std::optional<double> eps) {
  const bool clamps = eps && *eps >= 0;
  const double least = clamps ? *eps : 0;
  const Tensor isOutside = self.lt(least).logical_or(self.gt(1 - least));
  return gradient.div(self.mul(self.neg().add(1)))
      .masked_fill(isOutside, clamps ? 0 : std::numeric_limits<double>::quiet_NaN());
}

// ---- Scatters of one element into each row, as in the backward of max(dim)

Tensor isChosen(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source) {
  FUSER_SUPPORTED(self.dim() > 0, "a 0-dim tensor has no rows");
  dim = at::maybe_wrap_dim(dim, self.dim());
  std::vector<int64_t> sizes = self.sizes().vec();
  sizes[dim] = 1;
  FUSER_SUPPORTED(index.sizes() == sizes && source.sizes() == sizes,
                  "kernels cannot scatter several elements into a row");
  sizes.assign(self.dim() - dim, 1);
  sizes.front() = self.size(dim);
  // Below autograd, where this runs, a factory is not recorded.
  const c10::impl::ForceDispatchKeyGuard withFactories(
      c10::impl::tls_local_dispatch_key_set().included_, c10::default_excluded_set);
  return at::arange(self.size(dim), index.options()).reshape(sizes).eq(index);
}

Tensor scatter(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source) {
  return at::where(isChosen(self, dim, index, source), source, self);
}

Tensor scatterAdd(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source) {
  return at::where(isChosen(self, dim, index, source), self.add(source), self);
}

// ---- Images

// [batch, classes, height, width] as [pixels, classes].
Tensor asRows(const Tensor& scores) { return scores.movedim(1, -1).flatten(0, -2); }

std::tuple<Tensor, Tensor> pixelLoss(const Tensor& self, const Tensor& target,
                                     const std::optional<Tensor>& weight, int64_t reduction,
                                     int64_t ignored) {
  FUSER_SUPPORTED(self.dim() == 4 && self.select(1, 0).sizes() == target.sizes(),
                  "the sizes differ");
  const auto [loss, total] =
      at::nll_loss_forward(asRows(self), target.flatten(), weight, reduction, ignored);
  return {loss.dim() == 0 ? loss : loss.reshape(target.sizes()), total};
}

Tensor pixelLossBackward(const Tensor& gradient, const Tensor& self, const Tensor& target,
                         const std::optional<Tensor>& weight, int64_t reduction, int64_t ignored,
                         const Tensor& total) {
  const Tensor rows =
      at::nll_loss_backward(gradient.dim() == 0 ? gradient : gradient.flatten(), asRows(self),
                            target.flatten(), weight, reduction, ignored, total);
  return rows.unflatten(0, target.sizes()).movedim(-1, 1);
}

// The size of the windows along an axis, if they do not overlap.
int64_t windowSize(int64_t extent, int64_t windows) {
  FUSER_SUPPORTED(windows > 0 && extent > 0 && extent % windows == 0, "the windows overlap");
  return extent / windows;
}

Tensor adaptiveAverage(const Tensor& self, c10::IntArrayRef windows) {
  return self.unflatten(-1, {windows[1], windowSize(self.size(-1), windows[1])})
      .unflatten(-3, {windows[0], windowSize(self.size(-2), windows[0])})
      .mean({-3, -1});
}

Tensor adaptiveAverageBackward(const Tensor& gradient, const Tensor& self) {
  const int64_t height = windowSize(self.size(-2), gradient.size(-2));
  const int64_t width = windowSize(self.size(-1), gradient.size(-1));
  return gradient.div(height * width).repeat_interleave(height, -2).repeat_interleave(width, -1);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(aten, library) {
  library.impl("split.Tensor", kRecordingKey, split);
  library.impl("split_with_sizes", kRecordingKey, splitWithSizes);
  library.impl("unbind.int", kRecordingKey, unbind);
  library.impl("glu_backward", kRecordingKey, gluBackward);
  library.impl("log_sigmoid_forward", kRecordingKey, logSigmoidForward);
  library.impl("log_sigmoid_backward", kRecordingKey, logSigmoidBackward);
  library.impl("hardshrink_backward", kRecordingKey, shrinkBackward);
  library.impl("softshrink_backward", kRecordingKey, shrinkBackward);
  library.impl("_prelu_kernel_backward", kRecordingKey, preluBackward);
  library.impl("logit_backward", kRecordingKey, logitBackward);
  library.impl("scatter.src", kRecordingKey, scatter);
  library.impl("scatter_add", kRecordingKey, scatterAdd);
  library.impl("nll_loss2d_forward", kRecordingKey, pixelLoss);
  library.impl("nll_loss2d_backward", kRecordingKey, pixelLossBackward);
  library.impl("_adaptive_avg_pool2d", kRecordingKey, adaptiveAverage);
  library.impl("_adaptive_avg_pool2d_backward", kRecordingKey, adaptiveAverageBackward);
}

}  // namespace fuser
