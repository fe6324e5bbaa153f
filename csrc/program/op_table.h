// The table of the ops that a program may name. The files in ops/ fill it, a family each.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "program/program.h"

namespace fuser {

class OpCall;

// What the region finder and the interpreter need to know about an op.
enum class OpRole : uint8_t {
  Compute,
  View,       // its results are views of its first operand
  MaybeView,  // that or a copy, depending on strides and dtypes: reshape, contiguous, to
  Cast,       // a copy in another dtype
  Factory,    // reads no tensor
  Scalar      // yields a number
};

struct Parameter {
  std::string name;
  std::optional<Operand> fallback;
};

struct OpDefinition {
  static constexpr int kList = -1;
  using Translation = std::function<void(OpCall&)>;
  // Why no program may hold a call with these operands, or null.
  using Refusal = const char* (*)(const std::vector<Operand>&);
  // The positions of the operands that a call updates in place, as a norm does its statistics.
  using Updates = std::vector<int> (*)(const std::vector<Operand>&);

  std::string name;  // "aten.add.Tensor"
  std::string family;
  std::vector<Parameter> parameters;  // those of PyTorch's schema
  OpRole role = OpRole::Compute;
  int resultCount = 1;  // or kList
  Refusal refusal = nullptr;
  Updates updates = nullptr;
  bool reduces = false;      // some call of it has a reduction
  bool takesFloat8 = false;  // as an operand or a result
  // Whether kernels should take it depends on sizes or settings, for which only FX has guards.
  bool isOnlyForFx = false;
  Translation translation;

  std::vector<int> updated(const std::vector<Operand>& operands) const {
    return updates ? updates(operands) : std::vector<int>();
  }
  bool mayReturnView() const { return role == OpRole::View || role == OpRole::MaybeView; }
  // "add" for "aten.add.Tensor".
  std::string shortName() const;
};

struct OpTraits {
  OpRole role = OpRole::Compute;
  int resultCount = 1;
  OpDefinition::Refusal refusal = nullptr;
  OpDefinition::Updates updates = nullptr;
  std::optional<bool> reduces;      // if it differs from the rest of its family
  std::optional<bool> takesFloat8;  // likewise
};

class OpTable {
 public:
  // The one table, filled on first use.
  static const OpTable& instance();

  // add("add.Tensor add.Scalar", "self, other, alpha=1", ...) defines two overloads. The namespace
  // is aten and the overload is default, unless a name has all three parts or starts with
  // "scalar.".
  void add(std::string_view names, std::string_view parameters, const OpTraits& traits,
           const OpDefinition::Translation& translation);
  void add(std::string_view names, std::string_view parameters,
           const OpDefinition::Translation& translation) {
    add(names, parameters, {}, translation);
  }

  // Null if there is none.
  const OpDefinition* find(std::string_view name) const;
  // The same, among those that the TorchScript front end fuses.
  const OpDefinition* findForScript(std::string_view name) const;
  const auto& all() const { return ops_; }

 private:
  OpTable();

  struct Family {
    const char* name = "";
    void (*addOps)(OpTable&) = nullptr;
    bool reduces = false;
    bool takesFloat8 = false;
    bool isOnlyForFx = false;
  };
  Family family_;  // of the ops being added
  std::map<std::string, OpDefinition, std::less<>> ops_;
};

using Keywords = std::vector<std::pair<std::string, Operand>>;

// One operand for each parameter, matched as Python does. Throws a UserError if that fails, or if
// the op refuses them.
std::vector<Operand> bindOperands(const OpDefinition& op, std::vector<Operand> positional,
                                  const Keywords& keywords);

// "self, other, alpha=1"
std::string toString(const std::vector<Parameter>& parameters);

void addActivationOps(OpTable& table);
void addCastOps(OpTable& table);
void addFactoryOps(OpTable& table);
void addIndexingOps(OpTable& table);
void addLossOps(OpTable& table);
void addNormalizationOps(OpTable& table);
void addPointwiseOps(OpTable& table);
void addProductOps(OpTable& table);
void addRandomOps(OpTable& table);
void addReductionOps(OpTable& table);
void addResizeOps(OpTable& table);
void addScalarOps(OpTable& table);
void addScanOps(OpTable& table);
void addScatterOps(OpTable& table);
void addSoftmaxOps(OpTable& table);
void addSortOps(OpTable& table);
void addViewOps(OpTable& table);

}  // namespace fuser
