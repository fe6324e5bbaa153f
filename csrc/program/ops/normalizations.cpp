// Layer, RMS, group, instance and batch norm, forward and backward.
//
// Statistics have the dtypes that eager gives them on a GPU. Factors that belong to a row or a
// channel are combined before they meet the full tensor.
#include <algorithm>
#include <limits>

#include "program/op_call.h"

namespace fuser {
namespace {

using Optional = std::optional<Term>;

// One call of a norm. Its parameters are found by name.
class Norm {
 public:
  explicit Norm(OpCall& opCall)
      : call(opCall),
        input(call.tensor(call.find("input"))),
        x(call.floating(call.find("input"))) {}

  OpCall& call;
  const ProgramValue input;
  const Term x;

  DType dtype() const { return input.dtype(); }
  DType wideDType() const { return x->dtype(); }
  bool has(const char* name) const { return call.has(call.find(name)); }
  Term number(const char* name) const { return call.widened(call.find(name), dtype()); }
  Term inverseDeviation(Term variance) const {
    return compute(Math::Rsqrt, {variance + number("eps")});
  }

  // A weight, a statistic or a gradient, given the shape that lines it up.
  Term tensor(const char* name, const Shape& shape) const {
    const Term found = call.floating(call.find(name));
    FUSER_SUPPORTED(found->dtype() == wideDType(), name, " has another dtype than the input");
    FUSER_SUPPORTED(call.sizes.isEqual(product(found->shape()), product(shape)), name,
                    " has the wrong size");
    return reshape(found.get(), shape);
  }
  Optional optional(const char* name, const Shape& shape) const {
    return has(name) ? Optional(tensor(name, shape)) : std::nullopt;
  }
  DType dtypeOf(const char* name, DType otherwise) const {
    return has(name) ? call.tensor(call.find(name)).dtype() : otherwise;
  }

  // A running statistic after a batch in which it was `latest`.
  Term blended(const char* name, Term latest) const {
    const Term old = tensor(name, latest->shape());
    return mulAdd(latest - old, number("momentum"), old);
  }
  void updateRunning(Term mean, Term variance) const {
    if (!has("running_mean") && !has("running_var")) return;
    call.update(call.find("running_mean"), blended("running_mean", mean));
    call.update(call.find("running_var"), blended("running_var", variance));
  }

  void yield(Term result, const Shape& shape, DType as, const std::vector<int>& order = {}) const {
    call.yield(reshape(result.get(), shape), as, order);
  }
  // Results that `output_mask` turns off are None.
  void yieldIfAsked(Term result, const Shape& shape, DType as,
                    const std::vector<int>& order = {}) const {
    if (!call.flags(call.find("output_mask"))[call.results().size()]) return call.yieldNone();
    yield(result, shape, as, order);
  }
};

Term timesIfGiven(Term value, const Optional& factor) { return factor ? value * *factor : value; }

Term affine(Term value, const Optional& scale, const Optional& shift) {
  if (scale && shift) return mulAdd(value, *scale, *shift);
  return shift ? value + *shift : timesIfGiven(value, scale);
}

// ---- Over the last axes

struct Rows {
  Shape shape;       // of a row
  Shape statistics;  // the input's, with 1 for each axis of a row
  std::vector<int> inner;
  std::vector<int> outer;
};

Rows rowsOf(const Norm& n) {
  Rows rows{.shape = n.call.shape(n.call.find("normalized_shape")), .statistics = n.input.shape()};
  const int first = n.input.rank() - count(rows.shape);
  FUSER_SUPPORTED(first >= 0 && !rows.shape.empty(), "normalized_shape does not fit the input");
  const auto requireRow = [&](const Shape& shape, int from) {
    FUSER_SUPPORTED(count(shape) - from == count(rows.shape), "a rank does not fit");
    for (int i = 0; i < count(rows.shape); ++i) {
      FUSER_SUPPORTED(n.call.sizes.isEqual(shape[from + i], rows.shape[i]), "a size does not fit");
    }
  };
  requireRow(n.input.shape(), first);
  for (const char* name : {"weight", "bias"}) {
    if (n.has(name)) requireRow(n.call.tensor(n.call.find(name)).shape(), 0);
  }
  rows.shape.assign(rows.statistics.begin() + first, rows.statistics.end());
  std::fill(rows.statistics.begin() + first, rows.statistics.end(), 1);
  rows.outer = axisRange(0, first);
  rows.inner = axisRange(first, n.input.rank());
  return rows;
}

void layerNorm(OpCall& call) {
  const Norm n(call);
  const Rows rows = rowsOf(n);
  const Deviations d = deviationsOver(n.x, rows.inner);
  const Term scale = n.inverseDeviation(d.sumOfSquares / countOver(n.x, rows.inner));
  call.yield(
      affine(d.fromMean * scale, n.optional("weight", rows.shape), n.optional("bias", rows.shape)),
      n.dtype());
  if (call.resultCount() == 1) return;
  FUSER_SUPPORTED(product(rows.shape) != 0, "rows are empty");
  call.yield(d.mean, n.wideDType());
  call.yield(scale, n.wideDType());
}

void layerNormBackward(OpCall& call) {
  const Norm n(call);
  const Rows rows = rowsOf(n);
  const Term gradient = n.tensor("grad_out", n.input.shape());
  const Term scale = n.tensor("rstd", rows.statistics);
  const Term normalized = (n.x - n.tensor("mean", rows.statistics)) * scale;
  const Term weighted = timesIfGiven(gradient, n.optional("weight", rows.shape));
  const Term slope = -meanOver(weighted * normalized, rows.inner);
  const Term offset = meanOver(weighted, rows.inner);
  n.yieldIfAsked(mulAdd(normalized, slope, weighted - offset) * scale, n.input.shape(), n.dtype());
  n.yieldIfAsked(sumOver(gradient * normalized, rows.outer), rows.shape,
                 n.dtypeOf("weight", n.dtype()));
  n.yieldIfAsked(sumOver(gradient, rows.outer), rows.shape, n.dtypeOf("bias", n.dtype()));
}

void rmsNorm(OpCall& call) {
  const Norm n(call);
  const Rows rows = rowsOf(n);
  Term epsilon = n.dtype() == DType::Double ? std::numeric_limits<double>::epsilon()
                                            : std::numeric_limits<float>::epsilon();
  if (n.has("eps")) epsilon = n.number("eps");
  const Term scale = compute(Math::Rsqrt, {meanOver(n.x * n.x, rows.inner) + epsilon});
  call.yield(timesIfGiven(n.x * scale, n.optional("weight", rows.shape)), n.dtype());
  if (call.resultCount() == 2) call.yield(scale, n.wideDType());
}

void rmsNormBackward(OpCall& call) {
  const Norm n(call);
  const Rows rows = rowsOf(n);
  const Term gradient = n.tensor("grad_out", n.input.shape());
  const Term scale = n.tensor("rstd", rows.statistics);
  const Term normalized = n.x * scale;
  const Term weighted = timesIfGiven(gradient, n.optional("weight", rows.shape));
  const Term slope = -meanOver(weighted * normalized, rows.inner);
  n.yieldIfAsked(mulAdd(normalized, slope, weighted) * scale, n.input.shape(), n.dtype());
  n.yieldIfAsked(sumOver(gradient * normalized, rows.outer), rows.shape,
                 n.dtypeOf("weight", n.dtype()));
}

// ---- Over groups of channels

// The input is seen as [batch, groups, channels of a group, pixels].
struct Groups {
  Shape full;
  Shape statistics;  // [batch, groups, 1, 1]
  Shape channels;    // [1, groups, channels of a group, 1]
};

Groups groupsOf(const Norm& n, const Expr& groups) {
  const Shape shape = n.input.shape();
  FUSER_SUPPORTED(count(shape) >= 2 && n.call.sizes.isLess(0, groups) &&
                      n.call.sizes.isEqual(shape[1] % groups, 0) && !isEmpty(n.x.get()),
                  "the channels do not form groups");
  const Expr members = exactQuotient(shape[1], groups).value_or(shape[1] / groups);
  const Expr pixels = product({shape.begin() + 2, shape.end()});
  return {{shape[0], groups, members, pixels}, {shape[0], groups, 1, 1}, {1, groups, members, 1}};
}

// Yields the mean and the inverse deviation too if there are three results.
Deviations yieldGroupNorm(const Norm& n, const Expr& groupCount) {
  const Groups groups = groupsOf(n, groupCount);
  const Term x = reshape(n.x.get(), groups.full);
  const Deviations d = deviationsOver(x, {2, 3});
  const Term scale = n.inverseDeviation(d.sumOfSquares / countOver(x, {2, 3}));
  const Term factor = timesIfGiven(scale, n.optional("weight", groups.channels));
  n.yield(affine(d.fromMean, factor, n.optional("bias", groups.channels)), n.input.shape(),
          n.dtype());
  if (n.call.resultCount() == 3) {
    n.yield(d.mean, {groups.full[0], groupCount}, n.dtype());
    n.yield(scale, {groups.full[0], groupCount}, n.dtype());
  }
  return d;
}

void groupNormBackward(OpCall& call) {
  const Norm n(call);
  const Groups groups = groupsOf(n, call.integer(call.find("group")));
  const Term gradient = n.tensor("grad_out", groups.full);
  const Term fromMean = reshape(n.x.get(), groups.full) - n.tensor("mean", groups.statistics);
  const Term scale = n.tensor("rstd", groups.statistics);
  const Optional weight = n.optional("weight", groups.channels);

  const Term sums = sumOver(gradient, {3});
  const Term products = sumOver(gradient * fromMean, {3}) * scale;
  const Term share = -scale / countOver(gradient, {2, 3});
  const Term slope = sumOver(timesIfGiven(products, weight), {2}) * share * scale;
  const Term offset = sumOver(timesIfGiven(sums, weight), {2}) * share;
  n.yieldIfAsked(mulAdd(gradient, timesIfGiven(scale, weight), mulAdd(fromMean, slope, offset)),
                 n.input.shape(), n.dtype());
  const Shape channels = {n.input.shape()[1]};
  n.yieldIfAsked(sumOver(products, {0}), channels, n.dtypeOf("weight", n.dtype()));
  n.yieldIfAsked(sumOver(sums, {0}), channels, n.dtypeOf("weight", n.dtype()));
}

// ---- Over everything but the channel

struct Channels {
  Shape vector;   // [channels]
  Shape aligned;  // [1, channels, 1, ...]
  std::vector<int> others;
};

Channels channelsOf(const Norm& n) {
  const int rank = n.input.rank();
  FUSER_SUPPORTED(rank >= 2 && !isEmpty(n.x.get()), "the input has no channels, or is empty");
  Channels channels{{n.x->extent(1)}, Shape(rank, 1), axisRange(1, rank)};
  channels.aligned[1] = n.x->extent(1);
  channels.others[0] = 0;
  return channels;
}

void yieldScaled(const Norm& n, const Channels& channels, Term fromMean, Term scale) {
  const Term factor = timesIfGiven(scale, n.optional("weight", channels.aligned));
  n.call.yield(affine(fromMean, factor, n.optional("bias", channels.aligned)), n.dtype(),
               n.call.suggestedOrder(n.input));
}

// CUDA's own kernel keeps the input's order of axes. The CPU's and cuDNN's choose a memory format.
void requireOneOutputOrder(const Norm& n) {
  if (!n.call.tracksLayouts()) return;
  const Shape shape = n.input.shape();
  const Strided kept{shape, denseStrides(shape, n.call.requestedOrder(n.input))};
  FUSER_SUPPORTED(isDense(n.call.sizes, kept, n.call.suggestedOrder(n.input)),
                  "the layout of eager's result depends on the library that it picks");
}

// The results, as far as the op has them: the output, the mean, the inverse deviation, and the new
// running mean and variance. An op without those last two updates its operands instead.
void yieldBatchNorm(OpCall& call, bool training) {
  const Norm n(call);
  const Channels channels = channelsOf(n);
  requireOneOutputOrder(n);
  const auto running = [&](const char* name) { return n.tensor(name, channels.aligned); };
  const auto yieldRunning = [&](const char* name, const Optional& latest) {
    n.yield(latest ? n.blended(name, *latest) : running(name), channels.vector,
            n.dtypeOf(name, n.dtype()));
  };

  const Deviations d = deviationsOver(n.x, channels.others);
  const Term samples = countOver(n.x, channels.others);
  const Term mean = training ? d.mean : running("running_mean");
  const Term scale =
      n.inverseDeviation(training ? d.sumOfSquares / samples : running("running_var"));
  yieldScaled(n, channels, training ? d.fromMean : n.x - mean, scale);
  const Term unbiased = d.sumOfSquares / (samples - 1);
  if (training && call.resultCount() <= 3) n.updateRunning(mean, unbiased);
  if (call.resultCount() == 1) return;
  n.yield(mean, channels.vector, n.wideDType());
  n.yield(scale, channels.vector, n.wideDType());
  if (call.resultCount() == 3) return;
  yieldRunning("running_mean", training ? Optional(mean) : std::nullopt);
  yieldRunning("running_var", training ? Optional(unbiased) : std::nullopt);
}

void batchNorm(OpCall& call) { yieldBatchNorm(call, call.flag(call.find("training"))); }

void batchNormBackward(OpCall& call) {
  const Norm n(call);
  const Channels channels = channelsOf(n);
  const bool training = call.flag(call.find("train"));
  const Term gradient = n.tensor("grad_out", n.input.shape());
  const Term fromMean = n.x - n.tensor(training ? "save_mean" : "running_mean", channels.aligned);
  const Term scale = training ? n.tensor("save_invstd", channels.aligned)
                              : n.inverseDeviation(n.tensor("running_var", channels.aligned));
  const Term factor = timesIfGiven(scale, n.optional("weight", channels.aligned));

  const Term sums = sumOver(gradient, channels.others);
  const Term products = sumOver(gradient * fromMean, channels.others) * scale;
  const Term share = -factor / countOver(n.x, channels.others);
  const Term throughStatistics = mulAdd(fromMean, products * scale * share, sums * share);
  n.yieldIfAsked(training ? mulAdd(gradient, factor, throughStatistics) : gradient * factor,
                 n.input.shape(), n.dtype(), call.suggestedOrder(n.input));
  n.yieldIfAsked(products, channels.vector, n.dtypeOf("weight", n.dtype()));
  n.yieldIfAsked(sums, channels.vector, n.dtypeOf("weight", n.dtype()));
}

void instanceNorm(OpCall& call) {
  const Norm n(call);
  const Channels channels = channelsOf(n);
  if (call.flag(call.find("use_input_stats"))) {
    const Deviations d = yieldGroupNorm(n, channels.vector[0]);
    const Term variances = d.sumOfSquares / (countOver(d.fromMean, {2, 3}) - 1);
    return n.updateRunning(meanOver(d.mean, {0}), meanOver(variances, {0}));
  }
  const Term scale = n.inverseDeviation(n.tensor("running_var", channels.aligned));
  const Term factor = timesIfGiven(scale, n.optional("weight", channels.aligned));
  const Term fromMean = n.x - n.tensor("running_mean", channels.aligned);
  call.yield(affine(fromMean, factor, n.optional("bias", channels.aligned)), n.dtype());
}

// These ops update running statistics in place, which their schemas do not say.
std::vector<int> runningStatistics(const std::vector<Operand>& operands) {
  if (operands[5] == Operand{false}) return {};
  std::vector<int> positions = {3, 4};
  std::erase_if(positions, [&](int position) { return operands[position].isNone(); });
  return positions;
}

}  // namespace

void addNormalizationOps(OpTable& t) {
  const OpTraits two{.resultCount = 2};
  const OpTraits three{.resultCount = 3};
  t.add("layer_norm",
        "input, normalized_shape, weight=None, bias=None, eps=1e-05, cudnn_enable=True", layerNorm);
  t.add("native_layer_norm", "input, normalized_shape, weight, bias, eps", three, layerNorm);
  t.add("native_layer_norm_backward",
        "grad_out, input, normalized_shape, mean, rstd, weight, bias, output_mask", three,
        layerNormBackward);
  t.add("rms_norm", "input, normalized_shape, weight=None, eps=None", rmsNorm);
  t.add("_fused_rms_norm", "input, normalized_shape, weight, eps", two, rmsNorm);
  t.add("_fused_rms_norm_backward", "grad_out, input, normalized_shape, rstd, weight, output_mask",
        two, rmsNormBackward);

  t.add("group_norm", "input, num_groups, weight=None, bias=None, eps=1e-05, cudnn_enabled=True",
        [](OpCall& call) { yieldGroupNorm(Norm(call), call.integer(1)); });
  t.add("native_group_norm", "input, weight, bias, N, C, HxW, group, eps", three,
        [](OpCall& call) { yieldGroupNorm(Norm(call), call.integer(call.find("group"))); });
  t.add("native_group_norm_backward",
        "grad_out, input, mean, rstd, weight, N, C, HxW, group, output_mask", three,
        groupNormBackward);

  const std::string running = "input, weight, bias, running_mean, running_var, ";
  t.add("instance_norm", running + "use_input_stats, momentum, eps, cudnn_enabled",
        {.updates = runningStatistics}, instanceNorm);
  t.add("batch_norm", running + "training, momentum, eps, cudnn_enabled",
        {.updates = runningStatistics}, batchNorm);
  t.add("native_batch_norm", running + "training, momentum, eps",
        {.resultCount = 3, .updates = runningStatistics}, batchNorm);
  t.add("_native_batch_norm_legit.no_stats", "input, weight, bias, training, momentum, eps", three,
        batchNorm);
  t.add("_native_batch_norm_legit_functional", running + "training, momentum, eps",
        {.resultCount = 5}, batchNorm);
  t.add("_native_batch_norm_legit_no_training", running + "momentum, eps",
        {.resultCount = 3, .reduces = false},
        [](OpCall& call) { yieldBatchNorm(call, /*training=*/false); });
  t.add("native_batch_norm_backward",
        "grad_out, input, weight, running_mean, running_var, save_mean, save_invstd, train, eps, "
        "output_mask",
        three, batchNormBackward);
}

}  // namespace fuser
