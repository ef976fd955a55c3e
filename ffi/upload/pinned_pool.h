// A fixed set of pinned buffers, shared by all devices of one driver.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "driver.h"

namespace qdp {

inline constexpr int64_t kMaxChunkBytes = 8 << 20;

bool HasHappened(const Driver& driver, Event event);

class PinnedPool {
 public:
  static constexpr int kBuffers = 12;

  struct Buffer {
    int index;
    std::byte* data;
    std::optional<Event> last_copy;
  };

  struct Release {
    void operator()(Buffer* buffer) const;
    PinnedPool* pool;
  };

  using Lease = std::unique_ptr<Buffer, Release>;

  explicit PinnedPool(const Driver& driver);

  // A buffer that no copy is reading. Null if `abandon` is set first.
  Lease Acquire(const std::atomic<bool>& abandon);

 private:
  Lease TryAcquire();

  const Driver& driver_;
  std::array<Buffer, kBuffers> buffers_;
  std::mutex mutex_;
  std::vector<Buffer*> free_;
};

}  // namespace qdp
