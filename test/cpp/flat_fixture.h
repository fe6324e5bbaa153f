// A fixture that writes the flat IR of a kernel over [rows, columns] by hand.
#pragma once

#include <gtest/gtest.h>

#include "flat/value_builder.h"
#include "support/containers.h"

namespace fuser {

class FlatFixture : public testing::Test {
 protected:
  void setAxes(int64_t rows, int64_t columns) {
    flat.axes = {row = Expr::index("row", rows), column = Expr::index("column", columns)};
    position = row * columns + column;
  }

  int buffer(int64_t elements, DType dtype = DType::Float) {
    fusion.buffers.push_back({.role = Buffer::Role::Input,
                              .position = count(fusion.buffers),
                              .type = dtype,
                              .sizes = {elements},
                              .strides = {1}});
    return count(fusion.buffers) - 1;
  }

  int load(int from, const Expr& address) {
    return builder.add({.op = {.kind = OpKind::Read, .expr = address},
                        .type = fusion.buffers[from].type,
                        .buffer = from});
  }

  int rowSum(int value) {
    return builder.add({.op = {.kind = OpKind::Reduce},
                        .type = flat.values[value].type,
                        .operands = {value},
                        .reduced = only(1)});
  }

  Sizes sizes;
  Fusion fusion{sizes};
  FlatFusion flat{.source = &fusion};
  ValueBuilder builder{flat};
  Expr row, column, position;
};

}  // namespace fuser
