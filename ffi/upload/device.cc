#include "device.h"

#include <algorithm>
#include <cstring>
#include <exception>
#include <map>
#include <utility>

#include "stats.h"
#include "waiting.h"

namespace qdp {

Device& Device::Of(Platform platform, Stream stream, int ordinal) {
  struct Known {
    std::mutex mutex;
    std::map<Platform, PinnedPool*> pools;
    std::map<std::pair<Platform, Context>, Device*> devices;
  };
  static Known* known = new Known;

  const Driver& driver = Driver::Get(platform);
  Context context = 0;
  driver.Check(driver.context_of(stream, ordinal, &context), "find the device of XLA's stream");
  std::lock_guard lock(known->mutex);
  Device*& device = known->devices[{platform, context}];
  if (!device) {
    const ScopedContext current(driver, context);
    PinnedPool*& pool = known->pools[platform];
    if (!pool) pool = new PinnedPool(driver);
    device = new Device(driver, context, *pool);
  }
  return *device;
}

Device::Device(const Driver& driver, Context context, PinnedPool& pool)
    : driver_(driver),
      context_(context),
      pool_(pool),
      idle_stream_(NewStream()),
      order_event_(NewEvent()) {
  for (Stream& stream : side_streams_) stream = NewStream();
  for (Event& event : copied_) event = NewEvent();
}

Stream Device::NewStream() const {
  Stream stream = nullptr;
  driver_.Check(driver_.create_stream(&stream, kNonBlockingStream), "create a stream");
  return stream;
}

Event Device::NewEvent() const {
  Event event = nullptr;
  driver_.Check(driver_.create_event(&event, kUntimedEvent), "create an event");
  return event;
}

void Device::MarkCopy(Event event, Stream stream) const {
  const int status = driver_.record_event(event, stream);
  if (status != 0) driver_.synchronize(stream);  // Nothing else would guard the copy's source.
  driver_.Check(status, "record an event");
}

PinnedPool::Lease Device::Lease(const std::atomic<bool>& abandon) {
  const ScopedContext current(driver_, context_);
  return pool_.Acquire(abandon);
}

void Device::Send(PinnedPool::Buffer& buffer, std::byte* to, int64_t bytes, Stream stream) {
  const ScopedContext current(driver_, context_);
  driver_.Check(driver_.copy_to_device(to, buffer.data, bytes, stream), "copy to the device");
  MarkCopy(copied_[buffer.index], stream);
  buffer.last_copy = copied_[buffer.index];
  stats.bytes += bytes;
}

Event Device::SpareEvent() {
  std::lock_guard lock(spare_mutex_);
  if (spare_events_.empty()) return NewEvent();
  const Event event = spare_events_.back();
  spare_events_.pop_back();
  return event;
}

std::optional<Event> Device::SendPinned(const std::byte* from, std::byte* to, int64_t bytes) {
  const ScopedContext current(driver_, context_);
  void* unused = nullptr;
  // The driver may refuse a copy whose ends are pinned, if they belong to two allocations.
  if (driver_.locate_pinned(&unused, from, 0) != 0 ||
      driver_.locate_pinned(&unused, from + bytes - 1, 0) != 0 ||
      driver_.copy_to_device(to, from, bytes, side_stream(0)) != 0) {
    driver_.forget_error();
    return std::nullopt;
  }
  const Event copied = SpareEvent();
  MarkCopy(copied, side_stream(0));
  stats.bytes += bytes;
  stats.unstaged_bytes += bytes;
  return copied;
}

void Device::AwaitPinned(Event copied) {
  const ScopedContext current(driver_, context_);
  const int status = driver_.await_event(copied);
  if (status != 0) Drain();  // Nothing else would guard the copy's source.
  std::lock_guard lock(spare_mutex_);
  spare_events_.push_back(copied);
  driver_.Check(status, "finish a copy");
}

void Device::IgnoreOthersCaptures() const {
  int mode = kThreadLocalCapture;
  driver_.Check(driver_.exchange_capture_mode(&mode), "set the thread's capture mode");
}

void Device::ReadBack(void* to, const void* from, int64_t bytes, Stream stream) {
  const ScopedContext current(driver_, context_);
  const PinnedPool::Lease buffer = pool_.Acquire(std::atomic{false});
  for (int64_t done = 0; done < bytes; done += kMaxChunkBytes) {
    const int64_t size = std::min(kMaxChunkBytes, bytes - done);
    const std::byte* piece = static_cast<const std::byte*>(from) + done;
    driver_.Check(driver_.copy_to_host(buffer->data, piece, size, stream), "copy to the host");
    driver_.Check(driver_.synchronize(stream), "wait for the device");
    std::memcpy(static_cast<std::byte*>(to) + done, buffer->data, size);
  }
}

int32_t* Device::PinWord() {
  const ScopedContext current(driver_, context_);
  void* memory = nullptr;
  driver_.Check(driver_.allocate_pinned(&memory, sizeof(int32_t), kPortableMemory),
                "allocate pinned memory");
  return static_cast<int32_t*>(memory);
}

void Device::Order(Stream earlier, Stream later) {
  const ScopedContext current(driver_, context_);
  // A wait refers to the latest record at the time of the call, so one event serves all.
  std::lock_guard lock(order_mutex_);
  driver_.Check(driver_.record_event(order_event_, earlier), "record an event");
  driver_.Check(driver_.wait_for_event(later, order_event_, 0), "order two streams");
}

void Device::Fork(Stream stream) {
  for (Stream side : side_streams_) Order(stream, side);
}

void Device::Join(Stream stream) {
  for (Stream side : side_streams_) Order(side, stream);
}

void Device::Drain() noexcept {
  try {
    const ScopedContext current(driver_, context_);
    for (Stream side : side_streams_) driver_.synchronize(side);
  } catch (const std::exception&) {
    // A device that cannot be selected is copying nothing.
  }
}

std::optional<Landing> Device::AcquireLanding() {
  const ScopedContext current(driver_, context_);
  std::unique_lock lock(landing_mutex_);
  const bool busy = free_landings_.empty() || driver_.query_event(free_landings_[0].emptied) != 0;
  if (busy && landings_ < kMaxLandings) {
    void* memory = nullptr;
    const int status = driver_.allocate_device(&memory, kLandingBytes);
    if (status == 0) {
      ++landings_;
      return Landing{static_cast<std::byte*>(memory), NewEvent()};
    }
    if (landings_ == 0) driver_.Check(status, "allocate device memory outside JAX's pool");
    driver_.forget_error();
  }
  if (free_landings_.empty()) return std::nullopt;
  const Landing landing = free_landings_.front();
  free_landings_.pop_front();
  lock.unlock();
  try {
    WaitUntil([&] { return HasHappened(driver_, landing.emptied); });
  } catch (...) {
    ReleaseLanding(landing);
    throw;
  }
  return landing;
}

void Device::EmptyLanding(const Landing& landing, void* to, int64_t bytes, Stream stream) {
  const ScopedContext current(driver_, context_);
  driver_.Check(driver_.copy_on_device(to, landing.data, bytes, stream), "copy on the device");
  MarkCopy(landing.emptied, stream);
}

void Device::ReleaseLanding(const Landing& landing) {
  std::lock_guard lock(landing_mutex_);
  free_landings_.push_back(landing);
}

}  // namespace qdp
