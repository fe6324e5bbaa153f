// Prints a definition for each way in which this PyTorch casts to float8 unlike 2.11.
#include <torch/headeronly/util/Float8_e4m3fn.h>
#include <torch/headeronly/util/Float8_e8m0fnu.h>

#include <iostream>

int main() {
  if (!c10::Float8_e4m3fn(1000.0F).isnan()) std::cout << "FUSER_E4M3_SATURATES;";
  if (c10::Float8_e8m0fnu(0x1.4p-127F).x == 0) std::cout << "FUSER_E8M0_IS_NEAREST;";
}
