#include "workers.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "waiting.h"

namespace qdp {
namespace {

// One thread reads about 8 GB/s, and float64 needs twice the rate of the bus.
constexpr int kMaxThreads = 16;

// About the time that Python takes to come back with the next part or batch.
constexpr std::chrono::microseconds kLinger{500};

int UsableCores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::thread::hardware_concurrency();
}

class Workers {
 public:
  Workers() {
    try {
      for (int i = 1; i < StagingThreads(); ++i) std::thread([this] { Serve(); }).detach();
    } catch (const std::system_error&) {
      // The thread that waits for a transfer stages it too, so any number of workers will do.
    }
  }

  void Share(std::function<void()> work, int threads) {
    {
      std::lock_guard lock(mutex_);
      queue_.push_back(std::make_shared<std::function<void()>>(std::move(work)));
    }
    ++shares_;
    if (threads >= StagingThreads() - 1) return shared_.notify_all();
    for (int i = 0; i < threads; ++i) shared_.notify_one();
  }

 private:
  void Serve() {
#ifdef __linux__
    pthread_setname_np(pthread_self(), "qdp_jax.stage");
#endif
    std::unique_lock lock(mutex_);
    for (;;) {
      if (queue_.empty()) {
        const unsigned seen = shares_;
        lock.unlock();
        StayAwake(kLinger, [&] { return shares_ != seen; });
        lock.lock();
      }
      shared_.wait(lock, [this] { return !queue_.empty(); });
      const auto work = queue_.front();
      lock.unlock();
      (*work)();
      lock.lock();
      if (!queue_.empty() && queue_.front() == work) queue_.pop_front();
    }
  }

  std::atomic<unsigned> shares_{0};
  std::mutex mutex_;
  std::condition_variable shared_;
  std::deque<std::shared_ptr<std::function<void()>>> queue_;
};

}  // namespace

int StagingThreads() {
  static const int threads = std::clamp(UsableCores(), 3, kMaxThreads);
  return threads;
}

void ShareWork(std::function<void()> work, int threads) {
  static Workers* workers = new Workers;
  if (threads > 0) workers->Share(std::move(work), threads);
}

}  // namespace qdp
