#include "torch/donation.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>

#include <utility>

#include "support/containers.h"

namespace fuser {
namespace {

// The dispatcher passes only what the schema names, so the donation goes around it. It holds
// addresses, since a reference would make the tensor look shared.
thread_local c10::ArrayRef<const c10::TensorImpl*> donation;

}  // namespace

BoxedCall donating(BoxedCall call, std::vector<bool> donated) {
  return [call = std::move(call), donated = std::move(donated)](std::vector<c10::IValue>& stack) {
    const c10::ArrayRef<c10::IValue> tensors = stack[stack.size() - 2].toListRef();
    c10::SmallVector<const c10::TensorImpl*, 16> addresses;
    for (int i = 0; i < count(tensors); ++i) {
      if (donated.at(i) && tensors[i].isTensor()) {
        addresses.push_back(tensors[i].unsafeToTensorImpl());
      }
    }
    const auto outer = std::exchange(donation, addresses);
    const auto restore = c10::make_scope_exit([&] { donation = outer; });
    call(stack);
  };
}

bool isDonated(const at::Tensor& tensor) {
  return contains(donation, tensor.unsafeGetTensorImpl());
}

}  // namespace fuser
