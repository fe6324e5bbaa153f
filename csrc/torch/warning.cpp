#include "torch/warning.h"

#include <c10/util/Exception.h>

#include <atomic>

namespace fuser {
namespace {

std::atomic<WarningHandler> currentHandler{nullptr};

}  // namespace

void setWarningHandler(WarningHandler handler) { currentHandler = handler; }

void warn(const std::string& message) {
  if (const WarningHandler handler = currentHandler) return handler(message);
  TORCH_WARN(message);
}

}  // namespace fuser
