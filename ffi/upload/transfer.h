// One source on its way to one device buffer.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "device.h"
#include "source.h"
#include "stats.h"
#include "tiling.h"

namespace qdp {

// Each copy costs the bus some microseconds, so a chunk, which is one pinned buffer and one copy,
// is large. Threads fill it together, a slice each, so that the bus does not wait for the first.
// A source that is pinned and needs no conversion is one copy, from where it is.
class Transfer : public std::enable_shared_from_this<Transfer> {
 public:
  Transfer(Device& device, std::unique_ptr<Source> source);

  // Starts copying to a landing buffer, if the source fits one and one is free. Call it before
  // any other thread knows of the transfer.
  void StartEarly();

  // Arranges that `out` holds the source for whatever is queued on `stream` next. On return,
  // also by an exception, the source is no longer read, unless it is pinned.
  void Deliver(void* out, int64_t bytes, Stream stream);

  // Whether `Deliver` has returned. Rethrows what it threw. If so, no source is read any more.
  bool AwaitDelivery(std::chrono::milliseconds timeout);

  // Stops the transfer, at any stage. On return the source is no longer read.
  void Cancel();

 private:
  enum class State { kWaiting, kDelivering, kOver };

  struct Chunk {
    PinnedPool::Lease buffer;
    std::atomic<bool> leased{false};
    std::atomic<int64_t> staged_tiles{0};
  };

  void Start(std::byte* to);
  bool SendPinned();
  void AwaitPinnedCopy();
  void SendSlices();
  void SendSlice(int64_t slice);
  void DropBuffers();
  void FinishSlices();
  void RecordThreadStats() const;
  void CopyTo(std::byte* out, Stream stream);
  void Fail(const std::exception& error);
  void ThrowIfFailed() const;
  void End();

  Device& device_;
  const std::unique_ptr<Source> source_;
  const Tiling tiling_;
  const int64_t tiles_per_slice_;
  const int64_t tiles_per_chunk_;
  const int64_t slices_;
  std::vector<Chunk> chunks_;
  std::optional<Landing> landing_;
  std::optional<Stream> only_stream_;
  std::optional<Busy> busy_;
  std::optional<Event> pinned_copy_;
  std::byte* to_ = nullptr;
  int threads_ = 0;

  // Slices are claimed without a lock, on which threads would fall asleep.
  std::atomic<int64_t> next_slice_{0};
  std::atomic<size_t> sent_chunks_{0};
  std::atomic<int> senders_{0};
  std::atomic<bool> failed_{false};
  std::atomic<int64_t> slowest_nanoseconds_{0};  // Of the slices.
  std::atomic<bool> held_up_{false};             // Whether a thread lost its core in mid-slice.

  std::mutex mutex_;
  std::condition_variable over_;
  State state_ = State::kWaiting;
  std::string error_;
  bool out_of_range_ = false;
};

}  // namespace qdp
