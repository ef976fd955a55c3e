#include "workers.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "waiting.h"

namespace qdp {
namespace {

// One thread reads about 8 GB/s, and float64 needs twice the rate of the bus.
constexpr int kMaxThreads = 16;

constexpr std::chrono::milliseconds kBusyFor{250};

std::atomic<Clock::time_point> busy_until{};

int UsableCores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::thread::hardware_concurrency();
}

// Each has its own queue and lock, so that none waits for another that has lost its core.
class Worker {
 public:
  Worker() {
    std::thread([this] { Serve(); }).detach();
  }

  void Give(const std::function<void()>& work) {
    {
      std::lock_guard lock(mutex_);
      queue_.push_back(work);
    }
    given_.notify_one();
  }

 private:
  void Serve() {
#ifdef __linux__
    pthread_setname_np(pthread_self(), "qdp_jax.stage");
#endif
    for (;;) Next()();
  }

  // It sleeps at once. Polling would take a core from the caller or from XLA on a busy host.
  std::function<void()> Next() {
    std::unique_lock lock(mutex_);
    given_.wait(lock, [this] { return !queue_.empty(); });
    auto work = std::move(queue_.front());
    queue_.pop_front();
    return work;
  }

  std::mutex mutex_;
  std::condition_variable given_;
  std::deque<std::function<void()>> queue_;
};

std::vector<Worker*>* StartWorkers() {
  auto* workers = new std::vector<Worker*>;
  try {
    for (int i = 1; i < MaxThreads(); ++i) workers->push_back(new Worker);
  } catch (const std::system_error&) {
    // The thread that waits for a transfer stages it too, so any number of workers will do.
  }
  return workers;
}

}  // namespace

int MaxThreads() {
  static const int threads = std::clamp(UsableCores(), 3, kMaxThreads);
  return threads;
}

int ThreadsForShortTransfer() {
  return Clock::now() < busy_until.load() ? MaxThreads() * 3 / 4 : MaxThreads();
}

void ReportHoldUp() { busy_until = Clock::now() + kBusyFor; }

void ShareWork(const std::function<void()>& work, int count) {
  static const std::vector<Worker*>* workers = StartWorkers();
  count = std::min<int>(count, workers->size());
  for (int i = 0; i < count; ++i) (*workers)[i]->Give(work);
}

}  // namespace qdp
