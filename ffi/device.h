// What the pipeline keeps for each device: side streams, events and landing buffers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "driver.h"
#include "pinned_pool.h"
#include "source.h"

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

  // Stages elements [first, first + count) in a pinned buffer, and queues their copy to `to`.
  void Send(Source& source, int64_t first, int64_t count, std::byte* to, Stream stream);

  // Copies to the host once `stream` has run, and waits for that.
  void ReadBack(void* to, const void* from, int64_t bytes, Stream stream);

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

  Event NewEvent() const;
  void MarkCopy(Event event, Stream stream) const;
  void Order(Stream earlier, Stream later);

  const Driver& driver_;
  const Context context_;
  PinnedPool& pool_;
  std::array<Stream, 2> side_streams_{};
  std::vector<Event> copied_;  // One for each pinned buffer.

  std::mutex order_mutex_;
  Event order_event_;

  std::mutex landing_mutex_;
  std::deque<Landing> free_landings_;
  int landings_ = 0;
};

}  // namespace qdp
