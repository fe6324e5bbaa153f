#include "runtime/emulator/fiber.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "runtime/system.h"
#include "support/error.h"

// AddressSanitizer must be told of each switch. Without it in the process, these are null.
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** saved, const void* stack, size_t bytes);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* saved, const void** from, size_t* bytes);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* address, size_t bytes);
}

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

bool isSanitized() { return __sanitizer_start_switch_fiber != nullptr; }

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

#ifdef FUSER_FAST_FIBERS

void prepareContext(Context& context, char* stack, void (*function)()) {
  // Six registers, the address that the switch returns to, and the function's own return address,
  // whose 0 ends a backtrace.
  auto* top = reinterpret_cast<uintptr_t*>(stack + kStackBytes);
  top[-1] = 0;
  top[-2] = reinterpret_cast<uintptr_t>(function);
  context = top - 8;
}

void switchContexts(Context& from, Context& to) { fuserSwitchStacks(&from, to); }

#else

void prepareContext(Context& context, char* stack, void (*function)()) {
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, function, 0);
}

void switchContexts(Context& from, Context& to) { swapcontext(&from, &to); }

#endif

void switchAndReturn(Context& from, Context& to, const void* stack, size_t bytes) {
  void* saved = nullptr;
  if (isSanitized()) __sanitizer_start_switch_fiber(&saved, stack, bytes);
  switchContexts(from, to);
  if (isSanitized()) __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
}

}  // namespace

Fiber::~Fiber() {
  if (stack_ == nullptr) return;
  if (isSanitized()) __asan_unpoison_memory_region(stack_, kStackBytes);
  freeStacks().push_back(stack_);
}

void Fiber::enter() {
  Fiber& fiber = *starting;
  if (isSanitized())
    __sanitizer_finish_switch_fiber(nullptr, &fiber.callerStack_, &fiber.callerBytes_);
  fiber.body_();
  fiber.ended_ = true;
  if (isSanitized())
    __sanitizer_start_switch_fiber(nullptr, fiber.callerStack_, fiber.callerBytes_);
  switchContexts(fiber.own_, fiber.caller_);
}

bool Fiber::resume(void (*body)()) {
  if (stack_ == nullptr) {
    stack_ = takeStack();
    body_ = body;
    ended_ = false;
    starting = this;
    prepareContext(own_, stack_, enter);
  }
  switchAndReturn(caller_, own_, stack_, kStackBytes);
  if (ended_) freeStacks().push_back(std::exchange(stack_, nullptr));
  return ended_;
}

void Fiber::pause() { switchAndReturn(own_, caller_, callerStack_, callerBytes_); }

}  // namespace fuser::emulator
