// A fixed set of pinned buffers, shared by all devices of one driver.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>

#include "driver.h"

namespace qdp {

inline constexpr int64_t kMaxChunkBytes = 2 << 20;

// Sleeps until the event has happened, and says whether it had to. The driver's own wait would
// spin on cores that staging needs.
bool AwaitEvent(const Driver& driver, Event event);

class PinnedPool {
 public:
  struct Buffer {
    int index;
    std::byte* data;
    std::optional<Event> last_copy;
  };

  // One buffer that no copy is reading, held until the end of the scope.
  class Lease {
   public:
    explicit Lease(PinnedPool& pool);
    Lease(const Lease&) = delete;
    ~Lease() { pool_.Release(buffer_); }

    Buffer* operator->() { return &buffer_; }

   private:
    PinnedPool& pool_;
    Buffer buffer_;
  };

  explicit PinnedPool(const Driver& driver);

  int size() const { return size_; }

 private:
  void Release(const Buffer& buffer);

  const Driver& driver_;
  const int size_;
  std::mutex mutex_;
  std::condition_variable released_;
  std::deque<Buffer> free_;  // Oldest first, which is the first whose copy ends.
};

}  // namespace qdp
