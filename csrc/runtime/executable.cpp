#include "runtime/executable.h"

#include "support/error.h"

namespace fuser {

struct Executable::State {
  std::shared_ptr<const Program> program;
};

Executable::Executable(std::shared_ptr<const Program> program)
    : state_(std::make_unique<State>(State{std::move(program)})) {}

Executable::~Executable() = default;

std::shared_ptr<const BoundPlan> Executable::prepare(const Call& /*call*/) {
  throw Unsupported("no scheduler accepts this program");
}

}  // namespace fuser
