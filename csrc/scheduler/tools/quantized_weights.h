// Weights that are computed from small integers. A product has time for only a few instructions a
// weight, and the one that converts an integer runs too seldom.
#pragma once

#include <optional>
#include <vector>

#include "flat/reindex.h"

namespace fuser {

// A weight that is `code + offset - zero`, which is exact, and then some arithmetic with 16-bit
// floats. One instruction can do each step for two weights, and round as eager does.
struct PairedWeight {
  struct Step {
    Math math = Math::Mul;
    std::vector<int> operands;
    bool subtracts = false;  // the last one, in an Fma
  };
  int code = 0;  // the value of a byte, or of an integer of 7 bits
  int64_t offset = 0;
  std::optional<int> zero;  // the value of a small integer that many weights share
  std::vector<Step> steps;
  bool isNarrow = false;  // the user's own arithmetic is in 16 bits, so eager rounds each step
};

// Nothing if the value, rounded to `dtype`, is no such weight.
std::optional<PairedWeight> findPairedWeight(const FlatFusion& flat, int value, DType dtype);

// Adds to the flat fusion that `side` copies into.
class Dequantizer {
 public:
  Dequantizer(const FlatFusion& old, const FlatFusion& flat, ValueBuilder& builder, Reindexer& side)
      : old_(old), flat_(flat), builder_(builder), side_(side) {}

  // For `pairsOf` in device/product.cuh, with the steps that make weights of them.
  struct Codes {
    int value = 0;
    bool arePairs = false;
    std::vector<PairedWeight::Step> steps;
  };
  // The two weights of a pair differ in `pairAxis`. Nothing if floats would be cheaper.
  std::optional<Codes> paired(const PairedWeight& weight, DType dtype, int pairAxis);

  // A cheaper copy of the old value, if it casts a small integer or a float8 to a float, or
  // a small integer to an index.
  std::optional<int> cast(int index);

 private:
  std::optional<Codes> ofSevenBits(const PairedWeight& weight, DType dtype,
                                   std::optional<int> word);
  Codes ofByte(const PairedWeight& weight, int word);
  int widened(int index);
  int widenedCondition(int index);
  int smallAsFloat(int index);
  int number(int64_t value);
  std::optional<int> inLanes(int index, int pairAxis);
  std::optional<int> shiftedInLanes(const FlatValue& shift, int word);
  int inBothLanes(int byte);
  int bits(Math function, int word, int64_t constant);

  const FlatFusion& old_;
  const FlatFusion& flat_;
  ValueBuilder& builder_;
  Reindexer& side_;
};

}  // namespace fuser
