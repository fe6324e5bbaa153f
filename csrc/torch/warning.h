// Warnings for the user. PyTorch prints those raised under torch.ops to standard error, past
// Python's filters, so the Python module installs a handler of its own.
#pragma once

#include <string>

namespace fuser {

using WarningHandler = void (*)(const std::string& message);

// Null gives warnings back to PyTorch.
void setWarningHandler(WarningHandler handler);
void warn(const std::string& message);

}  // namespace fuser
