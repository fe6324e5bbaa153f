// Applies autocast's rules to the ops of a program, as it would to those of an unfused graph.
#pragma once

#include <memory>
#include <string>

#include "torch/run.h"

namespace fuser {

bool isAutocastOn();

// The program with a cast wherever autocast, as it is set now, casts an operand.
std::shared_ptr<const std::string> withAutocast(const ProgramCall& call);

}  // namespace fuser
