// Waits that usually last microseconds.
#pragma once

#include <chrono>
#include <thread>

namespace qdp {

using Clock = std::chrono::steady_clock;

// Not a yield, which on a busy host gives the core away for milliseconds.
inline void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Polls until `done()` or for `limit`. Waking a core that sleeps takes longer than most waits here.
template <typename Predicate>
bool SpinUntil(std::chrono::microseconds limit, Predicate done) {
  const auto end = Clock::now() + limit;
  while (!done()) {
    if (Clock::now() > end) return false;
    for (int i = 0; i < 16; ++i) Pause();
  }
  return true;
}

// Waits until `done()`, and says whether it had to. A long wait leaves the core to others.
template <typename Predicate>
bool WaitUntil(Predicate done) {
  if (done()) return false;
  if (!SpinUntil(std::chrono::microseconds(200), done)) {
    while (!done()) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return true;
}

}  // namespace qdp
