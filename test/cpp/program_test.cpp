#include "program/program.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "support/error.h"

namespace fuser {
namespace {

using testing::HasSubstr;

// Text of version 1 with every construct. It must parse in every later release.
constexpr const char* kEverything = R"(fuser 1
rounding eager
%0 = written tensor dynamic(2)
%1 = tensor dynamic(0, 1)
%2 = tensor
%3 = int dynamic
%4 = float
%5 = bool
%6 = aten.sym_size.int(%1, -1)
%7 = scalar.add(%3, %6)
%8 = aten.slice.Tensor(%0, dim=2, start=%3, end=%7)
%9 = rounded aten.add.Tensor(%1, -0.0, alpha=%4)
%10, _, %11 = aten.native_layer_norm.default(%9, [%6], None, %2, 1e-05)
%12 = aten._to_copy.default(%10, dtype=bfloat16, device="cuda:0", memory_format="channels_last")
%13 = aten.nan_to_num.default(%12, nan=nan, posinf=inf, neginf=-inf)
%14 = aten.sum.dim_IntList(%13, [], keepdim=True)
%15 = fuser.uniform.default(%2, [%6, 9223372036854775807], stream=1)
write %8 = %9
return %11
return %14 float16
return %15 order(1, 0)
return %13 float32 order()
)";

std::string errorOf(const std::string& text) {
  try {
    parseProgram(text);
  } catch (const UserError& error) {
    return error.what();
  }
  return "no error";
}

std::string errorOfLine(const std::string& line) {
  return errorOf("fuser 1\n%x = tensor\n" + line);
}

TEST(Program, PrintsAsItWasWritten) { EXPECT_EQ(toString(parseProgram(kEverything)), kEverything); }

TEST(Program, SpellingMakesNoDifference) {
  const std::string plain = "fuser 1\n%0 = tensor\n%1 = aten.add.Tensor(%0, 2.0)\nreturn %1\n";
  const std::string odd =
      "\xEF\xBB\xBF\r\n# a comment\r\n fuser\t1\r\n\r\n%in=tensor # another\r\n"
      "%out  =  aten.add.Tensor ( other = 2. , self=%in,alpha=1 )\r\n  return %out";
  EXPECT_EQ(toString(parseProgram(odd)), plain);
}

TEST(Program, FloatsReadBackExactly) {
  for (const double number : {0.1, 1e22, 5e-324, 1.7976931348623157e308, 100000.0, 1.0 / 3}) {
    const Program program = parseProgram(
        str("fuser 1\n%x = tensor\n%y = aten.mul.Tensor(%x, ", toString(Operand{number}), ")"));
    EXPECT_EQ(program.statements[0].operands[1], Operand{number});
  }
}

TEST(Program, ANewerVersionSaysSo) {
  EXPECT_THAT(errorOf("fuser 2\nwhatever comes later"), HasSubstr("version 2, which is newer"));
}

TEST(Program, FaultsHaveALineAndAColumn) {
  EXPECT_EQ(errorOf(""), "line 1, column 1: expected 'fuser 1', but found the end of the text");
  const std::pair<const char*, const char*> cases[] = {
      {"%y = aten.relu.default(%z)", "line 3, column 24: '%z' is not defined"},
      {"%x = aten.relu.default(%x)", "line 3, column 1: '%x' is defined twice"},
      {"%y = aten.from_file.default(\"f\")", "column 6: 'aten.from_file.default' is not an op"},
      {"%y = aten.relu.default(%x", "column 26: expected ',' or ')', but found the end"},
      {"%y = aten.relu.default(%x) 3", "column 28: expected the end of the line, but found '3'"},
      {"%y = aten.relu.default(%x, 1)", "column 6: aten.relu.default(self) was given 2 operands"},
      {"%y = aten.add.Tensor(%x)", "needs 'other'"},
      {"%y = aten.add.Tensor(%x, 1, beta=2)", "has no parameter 'beta'"},
      {"%y = aten.add.Tensor(%x, 1, other=2)", "was given 'other' twice"},
      {"%y = aten.add.Tensor(self=%x, 1)", "column 31: expected a keyword"},
      {"%y = aten.add.Tensor(%x, 99999999999999999999)", "is not a 64-bit integer"},
      {"%y = aten.add.Tensor(%x, 1.2.3)", "is not a 64-bit float"},
      {"%y = aten.add.Tensor(%x, \x01)", "but found the byte 1"},
      {"%y = aten.gelu.default(%x, \"a\\b\")", "column 30: a string holds printable ASCII"},
      {"%y = aten.view.default(%x, [[[[[1]]]]])", "column 32: lists nest at most 4 deep"},
      {"%y, %z = aten.relu.default(%x)", "has 1 result, not 2"},
      {"%y = aten.dropout.default(%x, 0.5, True)", "needs train=False"},
      {"%y = aten.batch_norm.default(%x, None, None, %x, %x, True, 0.1, 0.1, True)", "in place"},
      {"%y = written tensor", "written tensors come before"},
      {"%n = int\nreturn %n", "line 4, column 8: expected a tensor"},
      {"write %x = %x", "column 7: only a written tensor"},
      {"return %x order(0, 2)", "an order lists every axis once"},
      {"return %x order(0, 64)", "an axis is from 0 to 63"},
      {"return %x\n%y = tensor", "line 4, column 1: the order of lines"}};
  for (const auto& [line, message] : cases) EXPECT_THAT(errorOfLine(line), HasSubstr(message));
}

TEST(Program, SizeIsLimited) {
  EXPECT_THAT(errorOf(std::string(kMaxProgramBytes + 1, ' ')), HasSubstr("the limit is"));
  std::string names;
  for (int i = 0; i < kMaxProgramValues; ++i) names += "_,";
  EXPECT_THAT(errorOfLine(names), HasSubstr("at most 1000000 values"));
}

}  // namespace
}  // namespace fuser
