// What the pipeline keeps for each device: side streams, events and landing buffers.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "driver.h"
#include "pinned_pool.h"

namespace qdp {

// A buffer from XLA may be written only after every kernel queued before it, because one of them
// may still be using that memory. A copy that is to overlap those kernels lands here instead.
struct Landing {
  std::byte* data;
  Event emptied;
};

inline constexpr int64_t kLandingBytes = 64 << 20;
inline constexpr int kMaxLandings = 4;

class Device {
 public:
  // The device that XLA's `stream` runs on. Set up on first use, and never destroyed.
  static Device& Of(Platform platform, Stream stream, int ordinal);

  // Two, so that one copy is set up while another runs.
  Stream side_stream(int64_t chunk) const { return side_streams_[chunk % side_streams_.size()]; }

  // See `PinnedPool::Acquire`.
  PinnedPool::Lease Lease(const std::atomic<bool>& abandon);

  // Queues the copy of a filled buffer.
  void Send(PinnedPool::Buffer& buffer, std::byte* to, int64_t bytes, Stream stream);

  // Queues the copy of memory that is pinned already, if it is. Pass the event to `AwaitPinned`.
  std::optional<Event> SendPinned(const std::byte* from, std::byte* to, int64_t bytes);
  void AwaitPinned(Event copied);

  // From now on, no call of this thread invalidates a graph that another thread is capturing.
  void IgnoreOthersCaptures() const;

  // Copies to the host once `stream` has run, and waits for that.
  void ReadBack(void* to, const void* from, int64_t bytes, Stream stream);

  // The same for memory that nothing is writing, without waiting for any other work.
  void ReadBack(void* to, const void* from, int64_t bytes) {
    ReadBack(to, from, bytes, idle_stream_);
  }

  // A word of host memory that kernels can write at the same address. It is never freed.
  int32_t* PinWord();

  // Makes the side streams wait for what is queued on `stream`, and the other way round.
  void Fork(Stream stream);
  void Join(Stream stream);

  // Waits for the side streams, after a transfer that will not be joined.
  void Drain() noexcept;

  // Nothing if other transfers hold them all: waiting for those could deadlock.
  std::optional<Landing> AcquireLanding();
  void EmptyLanding(const Landing& landing, void* to, int64_t bytes, Stream stream);
  void ReleaseLanding(const Landing& landing);

 private:
  Device(const Driver& driver, Context context, PinnedPool& pool);

  Stream NewStream() const;
  Event NewEvent() const;
  Event SpareEvent();
  void MarkCopy(Event event, Stream stream) const;
  void Order(Stream earlier, Stream later);

  const Driver& driver_;
  const Context context_;
  PinnedPool& pool_;
  std::array<Stream, 2> side_streams_{};
  Stream idle_stream_;
  std::array<Event, PinnedPool::kBuffers> copied_{};

  std::mutex order_mutex_;
  Event order_event_;

  std::mutex spare_mutex_;
  std::vector<Event> spare_events_;

  std::mutex landing_mutex_;
  std::deque<Landing> free_landings_;
  int landings_ = 0;
};

}  // namespace qdp
