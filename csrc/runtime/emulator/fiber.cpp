#include "runtime/emulator/fiber.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <vector>

#include "runtime/system.h"
#include "support/error.h"

#ifdef FUSER_FAST_FIBERS
// Pushes the registers that a call preserves, saves the stack pointer in *from, and pops another
// set from the stack `to`.
extern "C" void fuserSwitchStacks(void** from, void* to);
asm(R"(
  .pushsection .text
  .globl fuserSwitchStacks
  .hidden fuserSwitchStacks
  .type fuserSwitchStacks, @function
fuserSwitchStacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#endif

namespace fuser::emulator {
namespace {

constexpr size_t kStackBytes = size_t{512} << 10;  // only the pages that are touched cost memory

Fiber* starting = nullptr;

// A kernel without barriers ends each thread before the next starts, and so uses one stack.
std::vector<char*>& freeStacks() {
  static auto* const stacks = new std::vector<char*>;
  return *stacks;
}

char* takeStack() {
  if (!freeStacks().empty()) {
    char* stack = freeStacks().back();
    freeStacks().pop_back();
    return stack;
  }
  // Stacks whose tops were all aligned alike would fight over a few sets of the processor's cache.
  static size_t made = 0;
  const size_t stagger = made++ % 61 * 1088;
  const size_t page = sysconf(_SC_PAGESIZE);
  void* memory = mmap(nullptr, page + stagger + kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  FUSER_REQUIRE(SetupError, memory != MAP_FAILED,
                "the emulator cannot make a stack: ", lastSystemError());
  mprotect(memory, page, PROT_NONE);  // an overflow crashes, and harms no other stack
  return static_cast<char*>(memory) + page + stagger;
}

}  // namespace

Fiber::~Fiber() {
  if (stack_ != nullptr) releaseStack();
}

void Fiber::releaseStack() {
  freeStacks().push_back(stack_);
  stack_ = nullptr;
}

void Fiber::enter() {
  Fiber& fiber = *starting;
  fiber.body_();
  fiber.ended_ = true;
  fiber.pause();
}

bool Fiber::resume(void (*body)()) {
  if (stack_ == nullptr) {
    stack_ = takeStack();
    body_ = body;
    ended_ = false;
    starting = this;
    prepareStack();
  }
#ifdef FUSER_FAST_FIBERS
  fuserSwitchStacks(&caller_, own_);
#else
  swapcontext(&caller_, &own_);
#endif
  if (ended_) releaseStack();
  return ended_;
}

#ifdef FUSER_FAST_FIBERS

void Fiber::prepareStack() {
  // Six registers, the address that the switch returns to, and enter()'s own return address, whose
  // 0 ends a backtrace.
  auto* top = reinterpret_cast<uintptr_t*>(stack_ + kStackBytes);
  top[-1] = 0;
  top[-2] = reinterpret_cast<uintptr_t>(&enter);
  own_ = top - 8;
}

void Fiber::pause() { fuserSwitchStacks(&own_, caller_); }

#else

void Fiber::prepareStack() {
  getcontext(&own_);
  own_.uc_stack.ss_sp = stack_;
  own_.uc_stack.ss_size = kStackBytes;
  makecontext(&own_, enter, 0);
}

void Fiber::pause() { swapcontext(&own_, &caller_); }

#endif

}  // namespace fuser::emulator
