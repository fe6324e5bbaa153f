#include "runtime/fork_guard.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace fuser {
namespace {

std::mutex gate;  // held across a fork, so that no thread gets its first guard
std::atomic<int> guardedThreads{0};
thread_local int guardsOfThread = 0;

void beforeFork() {
  gate.lock();
  while (guardedThreads > (guardsOfThread > 0 ? 1 : 0)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void afterFork() { gate.unlock(); }

[[maybe_unused]] const int kRegistered = pthread_atfork(beforeFork, afterFork, afterFork);

}  // namespace

ForkGuard::ForkGuard() {
  if (guardsOfThread++ > 0) return;
  const std::lock_guard lock(gate);
  ++guardedThreads;
}

ForkGuard::~ForkGuard() {
  if (--guardsOfThread == 0) --guardedThreads;
}

}  // namespace fuser
