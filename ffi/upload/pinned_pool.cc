#include "pinned_pool.h"

#include <algorithm>

#include "stats.h"
#include "waiting.h"

namespace qdp {

bool HasHappened(const Driver& driver, Event event) {
  const int status = driver.query_event(event);
  if (status != kNotReady) driver.Check(status, "finish a copy");
  return status != kNotReady;
}

PinnedPool::PinnedPool(const Driver& driver) : driver_(driver) {
  void* memory = nullptr;
  driver.Check(driver.allocate_pinned(&memory, kBuffers * kMaxChunkBytes, kPortableMemory),
               "allocate pinned memory");
  stats.pinned_bytes += kBuffers * kMaxChunkBytes;
  for (int i = 0; i < kBuffers; ++i) {
    buffers_[i] = {i, static_cast<std::byte*>(memory) + i * kMaxChunkBytes, std::nullopt};
    free_.push_back(&buffers_[i]);
  }
}

PinnedPool::Lease PinnedPool::Acquire(const std::atomic<bool>& abandon) {
  Lease lease;
  stats.pool_waits += WaitUntil([&] { return (lease = TryAcquire()) || abandon; });
  return lease;
}

PinnedPool::Lease PinnedPool::TryAcquire() {
  std::lock_guard lock(mutex_);
  // The latest first, so that a light load touches few buffers. Any whose copy is over will do,
  // since one stream may be stalled while others run.
  const auto found = std::find_if(free_.rbegin(), free_.rend(), [this](const Buffer* buffer) {
    return !buffer->last_copy || HasHappened(driver_, *buffer->last_copy);
  });
  if (found == free_.rend()) return nullptr;
  Buffer* buffer = *found;
  free_.erase(std::next(found).base());
  buffer->last_copy.reset();
  return Lease(buffer, {this});
}

void PinnedPool::Release::operator()(Buffer* buffer) const {
  std::lock_guard lock(pool->mutex_);
  pool->free_.push_back(buffer);
}

}  // namespace qdp
