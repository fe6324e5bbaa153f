// Exits with 1 if PyTorch casts a number beyond float8_e4m3fn to the largest one, and not to NaN.
#include <torch/headeronly/util/Float8_e4m3fn.h>

int main() { return c10::Float8_e4m3fn(1000.0F).isnan() ? 0 : 1; }
