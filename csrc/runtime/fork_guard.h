// Keeps fork() from copying the process in the middle of something.
#pragma once

namespace fuser {

// The child of a fork has one thread, and inherits every lock that the others held: ours, and those
// inside NVRTC. So fork() waits until no ForkGuard exists. Make one before taking a lock that is
// held for long. Guards nest, and any number of threads can hold one. A thread that does must not
// wait for Python, whose lock the forking thread holds.
class ForkGuard {
 public:
  ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();
};

}  // namespace fuser
