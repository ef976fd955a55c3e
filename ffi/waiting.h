// Waits that usually last microseconds.
#pragma once

#include <chrono>
#include <thread>

namespace qdp {

// Polls until `done()` or for `limit`. Waking a core that sleeps takes longer than most waits here.
template <typename Predicate>
bool StayAwake(std::chrono::microseconds limit, Predicate done) {
  const auto end = std::chrono::steady_clock::now() + limit;
  while (!done()) {
    if (std::chrono::steady_clock::now() > end) return false;
    std::this_thread::yield();
  }
  return true;
}

// Waits until `done()`, and says whether it had to. A long wait leaves the core to others.
template <typename Predicate>
bool WaitUntil(Predicate done) {
  if (done()) return false;
  if (!StayAwake(std::chrono::microseconds(200), done)) {
    while (!done()) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return true;
}

}  // namespace qdp
