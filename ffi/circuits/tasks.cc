#include "tasks.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>

namespace qdp::circuits {
namespace {

constexpr int64_t kMostTasks = 128;
// Waking a thread takes about this long.
constexpr double kWorkPerThread = 30'000;
constexpr double kLeastWorkPerTask = 12'000;
// Falling asleep and waking again would often take longer than the last task.
constexpr std::chrono::microseconds kLongestSpin{100};

// The caller works too, and waits only for tasks that have begun. So it cannot be stuck behind a
// helper that the pool never gets round to.
class Job {
 public:
  Job(int64_t count, const std::function<void(int64_t)>& task) : count_(count), task_(task) {}

  void Work() {
    for (int64_t number; (number = next_++) < count_;) {
      try {
        task_(number);
      } catch (...) {
        std::lock_guard lock(mutex_);
        error_ = std::current_exception();
      }
      if (++done_ == count_) {
        std::lock_guard lock(mutex_);
        finished_.notify_one();
      }
    }
  }

  void Wait() {
    const auto limit = std::chrono::steady_clock::now() + kLongestSpin;
    // It does not yield, since another thread would then keep the core for longer than the wait.
    while (done_ < count_ && std::chrono::steady_clock::now() < limit) continue;
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return done_ == count_; });
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const int64_t count_;
  const std::function<void(int64_t)>& task_;
  std::atomic<int64_t> next_ = 0, done_ = 0;
  std::mutex mutex_;
  std::condition_variable finished_;
  std::exception_ptr error_;
};

}  // namespace

void RunTasks(const Threads& threads, int64_t count, double work,
              const std::function<void(int64_t)>& task) {
  const int used = std::min<double>({1.0 * threads.count, 1.0 * count, work / kWorkPerThread});
  if (used < 2) {
    for (int64_t number = 0; number < count; ++number) task(number);
    return;
  }
  const auto job = std::make_shared<Job>(count, task);
  for (int helper = 1; helper < used; ++helper) threads.start([job] { job->Work(); });
  job->Work();
  job->Wait();
}

Tasks::Tasks(int64_t rows, int64_t blocks, double work) : rows_(rows), blocks_(blocks) {
  const int64_t most = std::clamp<double>(work / kLeastWorkPerTask, 1, kMostTasks);
  runs_ = std::min(rows, most);
  while (pieces_ < blocks && 2 * runs_ * pieces_ <= most) pieces_ *= 2;
}

}  // namespace qdp::circuits
