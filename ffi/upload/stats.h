// Counters for `upload_stats`.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>

#include "waiting.h"

namespace qdp {

struct Stats {
  std::atomic<int64_t> bytes{0};
  std::atomic<int64_t> pool_waits{0};
  std::atomic<int64_t> pinned_bytes{0};
  std::atomic<int64_t> busy_nanoseconds{0};
  std::atomic<int64_t> unstaged_bytes{0};  // Of `bytes`, those that were pinned already.
  // Sums over the transfers that were staged.
  std::atomic<int64_t> transfers{0};
  std::atomic<int64_t> threads{0};
  std::atomic<int64_t> hold_ups{0};  // Transfers in which a thread lost its core while staging.
  std::atomic<int64_t> slowest_slice_nanoseconds{0};
};

inline Stats stats;

// Counts the time during which at least one of these exists.
class Busy {
 public:
  Busy() {
    std::lock_guard lock(state().mutex);
    if (state().count++ == 0) state().since = Clock::now();
  }
  Busy(const Busy&) = delete;
  ~Busy() {
    std::lock_guard lock(state().mutex);
    if (--state().count == 0) {
      stats.busy_nanoseconds += std::chrono::nanoseconds(Clock::now() - state().since).count();
    }
  }

 private:
  struct State {
    std::mutex mutex;
    int count = 0;
    Clock::time_point since;
  };

  static State& state() {
    static State* state = new State;
    return *state;
  }
};

}  // namespace qdp
