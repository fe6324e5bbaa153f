// Counts the calls that run op by op on a device where kernels run.
#pragma once

#include <string_view>

namespace fuser {

// Kernels cannot take the call. In strict mode that raises, unless a test expects it.
void reportDeclined(std::string_view program, std::string_view reason);

// The call needs something that only PyTorch's ops give, such as a tangent. It never raises.
void countDeclined();

// While there are more beginnings than ends, strict mode lets declined calls pass, in all threads.
void beginExpectingDeclined();
void endExpectingDeclined();

}  // namespace fuser
