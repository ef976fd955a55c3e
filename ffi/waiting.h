// Waits that usually last microseconds.
#pragma once

#include <chrono>
#include <thread>

namespace qdp {

// Polls until `done()`, and says whether it had to. Waking a sleeping core takes longer than most
// of these waits, so it stays awake at first; a long wait leaves the core to others.
template <typename Predicate>
bool WaitUntil(Predicate done) {
  if (done()) return false;
  const auto drowsy = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (!done()) {
    if (std::chrono::steady_clock::now() < drowsy) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
  return true;
}

}  // namespace qdp
