#include "program/op_table.h"

#include <algorithm>
#include <sstream>

#include "program/scanner.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

std::string qualified(const std::string& name) {
  const auto dots = std::ranges::count(name, '.');
  if (dots == 2 || name.starts_with("scalar.")) return name;
  return "aten." + name + (dots == 0 ? ".default" : "");
}

std::vector<Parameter> parseParameters(std::string_view text) {
  Scanner scanner(text);
  std::vector<Parameter> parameters;
  do {
    Parameter& parameter = parameters.emplace_back();
    parameter.name = scanner.word("a parameter");
    if (scanner.accept('=')) parameter.fallback = scanner.operand({});
  } while (scanner.accept(','));
  scanner.endLine();
  return parameters;
}

}  // namespace

std::string OpDefinition::shortName() const {
  const size_t start = name.find('.') + 1;
  return name.substr(start, name.find('.', start) - start);
}

OpTable::OpTable() {
  constexpr bool kReduces = true;
  const Family families[] = {
      {"pointwise", addPointwiseOps},
      {"activation", addActivationOps},
      {.name = "cast", .addOps = addCastOps, .takesFloat8 = true},
      {.name = "view", .addOps = addViewOps, .takesFloat8 = true},
      {.name = "resize", .addOps = addResizeOps, .takesFloat8 = true},
      {"reduction", addReductionOps, kReduces},
      {.name = "scan", .addOps = addScanOps, .reduces = true, .isOnlyForFx = true},
      {.name = "sort", .addOps = addSortOps, .reduces = true, .isOnlyForFx = true},
      {.name = "scatter", .addOps = addScatterOps, .reduces = true, .isOnlyForFx = true},
      {.name = "product", .addOps = addProductOps, .reduces = true, .isOnlyForFx = true},
      {"softmax", addSoftmaxOps, kReduces},
      {"normalization", addNormalizationOps, kReduces},
      {"loss", addLossOps, kReduces},
      {.name = "indexing", .addOps = addIndexingOps, .takesFloat8 = true},
      {.name = "factory", .addOps = addFactoryOps, .takesFloat8 = true},
      {"random", addRandomOps},
      {.name = "scalar", .addOps = addScalarOps, .takesFloat8 = true}};
  for (const Family& family : families) {
    family_ = family;
    family.addOps(*this);
  }
}

const OpTable& OpTable::instance() {
  static const OpTable table;
  return table;
}

void OpTable::add(std::string_view names, std::string_view parameters, const OpTraits& traits,
                  const OpDefinition::Translation& translation) {
  OpDefinition op{.family = family_.name,
                  .parameters = parseParameters(parameters),
                  .role = traits.role,
                  .resultCount = traits.resultCount,
                  .refusal = traits.refusal,
                  .updates = traits.updates,
                  .reduces = traits.reduces.value_or(family_.reduces),
                  .takesFloat8 = traits.takesFloat8.value_or(family_.takesFloat8),
                  .isOnlyForFx = family_.isOnlyForFx,
                  .translation = translation};
  std::istringstream words{std::string(names)};
  for (std::string name; words >> name;) {
    op.name = qualified(name);
    FUSER_ASSERT(ops_.emplace(op.name, op).second, op.name, " is defined twice");
  }
}

const OpDefinition* OpTable::find(std::string_view name) const {
  const auto found = ops_.find(name);
  return found == ops_.end() ? nullptr : &found->second;
}

const OpDefinition* OpTable::findForScript(std::string_view name) const {
  const OpDefinition* op = find(name);
  return op && !op->isOnlyForFx ? op : nullptr;
}

std::vector<Operand> bindOperands(const OpDefinition& op, std::vector<Operand> positional,
                                  const Keywords& keywords) {
  const auto signature = [&] { return str(op.name, "(", toString(op.parameters), ")"); };
  FUSER_CHECK(positional.size() <= op.parameters.size(), signature(), " was given ",
              positional.size(), " operands");
  std::vector<bool> given(op.parameters.size());
  std::fill_n(given.begin(), positional.size(), true);
  std::vector<Operand> operands = std::move(positional);
  operands.resize(op.parameters.size());

  for (const auto& [name, operand] : keywords) {
    const auto found = std::ranges::find(op.parameters, name, &Parameter::name);
    FUSER_CHECK(found != op.parameters.end(), signature(), " has no parameter '", name, "'");
    const auto position = found - op.parameters.begin();
    FUSER_CHECK(!given[position], signature(), " was given '", name, "' twice");
    given[position] = true;
    operands[position] = operand;
  }
  for (int i = 0; i < count(operands); ++i) {
    if (given[i]) continue;
    const Parameter& parameter = op.parameters[i];
    FUSER_CHECK(parameter.fallback, signature(), " needs '", parameter.name, "'");
    operands[i] = *parameter.fallback;
  }
  const char* refusal = op.refusal ? op.refusal(operands) : nullptr;
  FUSER_CHECK(!refusal, op.name, " ", refusal);
  return operands;
}

std::string toString(const std::vector<Parameter>& parameters) {
  return join(parameters, ", ", [](const Parameter& parameter) {
    return parameter.name + (parameter.fallback ? "=" + toString(*parameter.fallback) : "");
  });
}

}  // namespace fuser
