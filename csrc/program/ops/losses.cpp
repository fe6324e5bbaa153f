// Losses.
#include "program/ops/elementwise.h"

namespace fuser {
namespace {

enum class Total : uint8_t { None, Mean, Sum };  // ATen's numbers

Total totalOf(const OpCall& call) {
  const int64_t number = call.pinnedInteger(call.find("reduction"));
  FUSER_SUPPORTED(number >= 0 && number <= 2, "no reduction ", number);
  return static_cast<Total>(number);
}

Term sumOfAll(Term values) {
  const std::vector<int> axes = axisRange(0, values->rank());
  return squeeze(sumOver(values, axes).get(), axes);
}

Term elementsOf(Term values) { return countOver(values, axisRange(0, values->rank())); }

// Scores [batch, classes, ...] or [classes], with one class for each sample. Values for each sample
// keep the class axis, with extent 1.
class Classes {
 public:
  explicit Classes(OpCall& opCall)
      : call(opCall),
        dtype(call.tensor(call.find("self")).dtype()),
        scores(call.floating(call.find("self"))),
        axis(scores->rank() == 1 ? 0 : 1) {
    FUSER_SUPPORTED(scores->rank() > 0 && !isEmpty(scores.get()), "there are no scores");
    if (!call.has(call.find("weight"))) return;
    const ProgramValue given = call.tensor(call.find("weight"));
    FUSER_SUPPORTED(given.dtype() == dtype && given.rank() == 1 &&
                        call.sizes.isEqual(given.shape()[0], scores->extent(axis)),
                    "weight does not have one value for each class");
    Shape shape(scores->rank(), 1);
    shape[axis] = given.shape()[0];
    weights = reshape(call.widened(given, dtype).get(), shape);
  }

  OpCall& call;
  const DType dtype;
  const Term scores;
  const int axis;
  std::optional<Term> weights;

  Shape sampleShape() const {
    Shape shape = scores->shape();
    shape[axis] = 1;
    return shape;
  }
  Term weighted(Term values) const { return weights ? values * *weights : values; }
  Term perSample(Term values) const { return squeeze(values.get(), {axis}); }
};

struct Targets {
  Term counts;  // false for an ignored sample
  Term index;   // 0 for one
  Term weight;  // likewise
};

// The element of each sample's class.
Term pick(const Classes& classes, Term values, Term index) {
  std::vector<GatherAxis> axes;
  for (int axis = 0; axis < values->rank(); ++axis) axes.push_back({.axis = axis});
  axes[classes.axis] = {.index = index.get()};
  return gather(values.get(), classes.sampleShape(), axes);
}

Targets targetsOf(const Classes& classes) {
  const OpCall& call = classes.call;
  const ProgramValue given = call.tensor(call.find("target"));
  const Shape shape = classes.sampleShape();
  FUSER_SUPPORTED(given.dtype() == DType::Int64 && given.rank() == count(shape) - 1,
                  "target is not one int64 for each sample");
  const Term target = unsqueeze(given.tensor, {classes.axis});
  for (int axis = 0; axis < count(shape); ++axis) {
    FUSER_SUPPORTED(call.sizes.isEqual(target->extent(axis), shape[axis]), "the sizes differ");
  }
  const Term counts = differs(target, call.widened(call.find("ignore_index"), DType::Int64));
  const Term index =
      checkIndex(where(counts, target, 0).get(), classes.scores->extent(classes.axis));
  if (!classes.weights) return {counts, index, as(counts, classes.scores->dtype())};
  return {counts, index, where(counts, pick(classes, *classes.weights, index), 0)};
}

// Yields the total weight too if there are two results.
void yieldLoss(const Classes& classes, Term losses, Term totalWeight) {
  OpCall& call = classes.call;
  const Total total = totalOf(call);
  if (total == Total::None) call.yield(classes.perSample(losses), classes.dtype);
  if (total == Total::Sum) call.yield(sumOfAll(losses), classes.dtype);
  if (total == Total::Mean) call.yield(sumOfAll(losses) / totalWeight, classes.dtype);
  if (call.resultCount() == 1) return;
  const bool isUnused = total == Total::None && classes.axis == 1;
  call.yield(isUnused ? constant(call.fusion, 0.0, totalWeight->dtype()) : totalWeight,
             classes.dtype);
}

void negativeLogLikelihood(OpCall& call) {
  const Classes classes(call);
  const Targets targets = targetsOf(classes);
  const Term losses = -pick(classes, classes.scores, targets.index) * targets.weight;
  yieldLoss(classes, where(targets.counts, losses, 0), sumOfAll(targets.weight));
}

void negativeLogLikelihoodBackward(OpCall& call) {
  const Classes classes(call);
  const Targets targets = targetsOf(classes);
  const Total total = totalOf(call);
  Term gradient = call.widened(call.tensor(0), classes.dtype);
  gradient = reshape(gradient.get(), total == Total::None ? classes.sampleShape() : Shape());
  if (total == Total::Mean) {
    gradient = gradient / call.widened(call.tensor(call.find("total_weight")), classes.dtype);
  }
  const Term atTarget = where(targets.counts, -gradient * targets.weight, 0);
  const Term position = indexAlong(call.fusion, classes.scores->shape(), classes.axis);
  call.yield(where(equals(position, targets.index), atTarget, 0), classes.dtype);
}

// The log-probabilities of the chosen classes come from the scores, so nothing as wide is stored.
void crossEntropy(OpCall& call) {
  const Classes classes(call);
  const std::vector<int> axes = {classes.axis};
  const Exponentials e = exponentialsOver(classes.scores, axes);
  const Term logSum = compute(Math::Log, {e.sum});
  const Term surprises = classes.weighted(logSum - e.shifted);
  const int position = call.find("label_smoothing");
  const bool smooths = call.literal(position) != 0.0;
  FUSER_SUPPORTED(call.literal(position).value_or(0) <= 1, "label_smoothing is above 1");
  const Term smoothing = larger(call.widened(position, classes.dtype), 0);
  const Term uniform = smoothing / countOver(classes.scores, axes);

  const ProgramValue target = call.tensor(1);
  if (isFloating(target.dtype())) {
    FUSER_SUPPORTED(target.dtype() == classes.dtype && target.shape() == classes.scores->shape() &&
                        call.sizes.isLess(call.integer(call.find("ignore_index")), 0),
                    "target does not have a probability for each score");
    const Term given = call.floating(1);
    const Term losses =
        sumOver(surprises * (smooths ? mulAdd(given, 1 - smoothing, uniform) : given), axes);
    return yieldLoss(classes, losses, elementsOf(losses));
  }
  const Targets targets = targetsOf(classes);
  Term losses =
      (logSum - (pick(classes, classes.scores, targets.index) - e.maximum)) * targets.weight;
  if (smooths) losses = mulAdd(losses, 1 - smoothing, sumOver(surprises, axes) * uniform);
  yieldLoss(classes, where(targets.counts, losses, 0), sumOfAll(targets.weight));
}

void squaredError(OpCall& call) {
  const Elementwise x(call, {0, 1}, kFloatOnly);
  const Term error = x[0] - x[1];
  const Total total = totalOf(call);
  if (total == Total::None) return x.yield(error * error);
  const Term sum = sumOfAll(error * error);
  call.yield(total == Total::Sum ? sum : sum / elementsOf(error), x.dtype());
}

void squaredErrorBackward(OpCall& call) {
  const Elementwise x(call, {1, 2, 0}, kFloatOnly);
  const Term factor = totalOf(call) == Total::Mean ? x[0] * (2 / elementsOf(x[1])) : x[0] * 2;
  call.yield((x[1] - x[2]) * factor, x.dtype());
}

}  // namespace

void addLossOps(OpTable& t) {
  const std::string usual = "self, target, weight=None, reduction=1, ignore_index=-100";
  t.add("nll_loss nll_loss_nd", usual, negativeLogLikelihood);
  t.add("nll_loss_forward", "self, target, weight, reduction, ignore_index", {.resultCount = 2},
        negativeLogLikelihood);
  t.add("nll_loss_backward",
        "grad_output, self, target, weight, reduction, ignore_index, total_weight",
        {.reduces = false}, negativeLogLikelihoodBackward);
  t.add("cross_entropy_loss", usual + ", label_smoothing=0.0", crossEntropy);
  t.add("mse_loss", "self, target, reduction=1", squaredError);
  t.add("mse_loss_backward", "grad_output, self, target, reduction", {.reduces = false},
        squaredErrorBackward);
}

}  // namespace fuser
