// A function that runs on a stack of its own, and can pause. Each emulated thread is one.
#pragma once

#include <cstddef>

// On x86-64 a switch is a dozen instructions. swapcontext, which makes a system call, serves the
// other processors.
#ifdef __x86_64__
#define FUSER_FAST_FIBERS
#else
#include <ucontext.h>
#endif

namespace fuser::emulator {

#ifdef FUSER_FAST_FIBERS
using Context = void*;  // the stack pointer
#else
using Context = ucontext_t;
#endif

// Only one thread of the process may use fibers at a time.
class Fiber {
 public:
  Fiber() = default;
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  // Abandons a paused function: nothing on its stack is destroyed.
  ~Fiber();

  // Continues the function, or starts `body`, which must not throw. Returns whether it has ended;
  // after that the fiber can start anew.
  bool resume(void (*body)());
  // Called by the function: returns from resume().
  void pause();

 private:
  static void enter();

  char* stack_ = nullptr;
  void (*body_)() = nullptr;
  bool ended_ = false;
  const void* callerStack_ = nullptr;  // these two are for AddressSanitizer
  size_t callerBytes_ = 0;
  Context own_{};
  Context caller_{};
};

}  // namespace fuser::emulator
