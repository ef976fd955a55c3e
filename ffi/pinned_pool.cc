#include "pinned_pool.h"

#include <chrono>
#include <thread>

#include "stats.h"
#include "workers.h"

namespace qdp {
namespace {

// One being filled, one on the bus, and one queued so that the bus never idles.
constexpr int kBuffersPerThread = 3;

}  // namespace

bool AwaitEvent(const Driver& driver, Event event) {
  for (bool waited = false;; waited = true) {
    const int status = driver.query_event(event);
    if (status != kNotReady) return driver.Check(status, "finish a copy"), waited;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

PinnedPool::PinnedPool(const Driver& driver)
    : driver_(driver), size_(kBuffersPerThread * StagingThreads()) {
  void* memory = nullptr;
  driver.Check(driver.allocate_pinned(&memory, size_ * kMaxChunkBytes, kPortableMemory),
               "allocate pinned memory");
  stats.pinned_bytes += size_ * kMaxChunkBytes;
  for (int i = 0; i < size_; ++i) {
    free_.push_back({i, static_cast<std::byte*>(memory) + i * kMaxChunkBytes, std::nullopt});
  }
}

PinnedPool::Lease::Lease(PinnedPool& pool) : pool_(pool) {
  std::unique_lock lock(pool.mutex_);
  bool waited = pool.free_.empty();
  pool.released_.wait(lock, [&] { return !pool.free_.empty(); });
  buffer_ = pool.free_.front();
  pool.free_.pop_front();
  lock.unlock();
  try {
    if (buffer_.last_copy) waited |= AwaitEvent(pool.driver_, *buffer_.last_copy);
  } catch (...) {
    pool.Release(buffer_);
    throw;
  }
  buffer_.last_copy.reset();
  stats.pool_waits += waited;
}

void PinnedPool::Release(const Buffer& buffer) {
  std::lock_guard lock(mutex_);
  free_.push_back(buffer);
  released_.notify_one();
}

}  // namespace qdp
