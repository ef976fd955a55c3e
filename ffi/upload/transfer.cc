#include "transfer.h"

#include <algorithm>
#include <cfenv>
#include <ctime>
#include <stdexcept>
#include <utility>

#include "waiting.h"
#include "workers.h"

namespace qdp {
namespace {

constexpr int64_t kSliceBytes = 256 << 10;

// A smaller transfer gets smaller chunks, so that the bus starts well before staging ends.
constexpr int64_t kLeastChunks = 8;
constexpr int64_t kMinChunkBytes = 1 << 20;

// A thread that is off its core for this long has been held up. A scheduler's time slice is longer.
constexpr int64_t kHoldUpNanoseconds = 500'000;

// XLA's threads, and any that they start, treat subnormal numbers as zero.
class ScopedExactFloats {
 public:
  ScopedExactFloats() {
    std::fegetenv(&previous_);
    std::fesetenv(FE_DFL_ENV);
  }
  ScopedExactFloats(const ScopedExactFloats&) = delete;
  ~ScopedExactFloats() { std::fesetenv(&previous_); }

 private:
  std::fenv_t previous_;
};

int64_t NanosecondsOnCore() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec;
}

int64_t SlicesPerChunk(int64_t total_bytes, int64_t slice_bytes) {
  const int64_t bytes = std::clamp(total_bytes / kLeastChunks, kMinChunkBytes, kMaxChunkBytes);
  return std::max<int64_t>(1, bytes / slice_bytes);
}

}  // namespace

Transfer::Transfer(Device& device, std::unique_ptr<Source> source)
    : device_(device),
      source_(std::move(source)),
      tiling_(*source_),
      tiles_per_slice_(DivideUp(kSliceBytes, tiling_.max_bytes())),
      tiles_per_chunk_(tiles_per_slice_ *
                       SlicesPerChunk(source_->bytes(), tiles_per_slice_ * tiling_.max_bytes())),
      slices_(DivideUp(tiling_.count(), tiles_per_slice_)),
      chunks_(DivideUp(tiling_.count(), tiles_per_chunk_)) {}

void Transfer::StartEarly() {
  if (source_->bytes() <= kLandingBytes) landing_ = device_.AcquireLanding();
  if (landing_) Start(landing_->data);
}

void Transfer::Start(std::byte* to) {
  to_ = to;
  for (Chunk& chunk : chunks_) chunk.leased = false, chunk.staged_tiles = 0;
  sent_chunks_ = 0;
  {
    std::lock_guard lock(mutex_);
    busy_.emplace();
  }
  if (SendPinned()) return;
  // In a long transfer the other threads go on with other chunks while one is held up.
  const bool is_long = source_->bytes() > kLandingBytes;
  const int most = is_long ? MaxThreads() : ThreadsForShortTransfer();
  threads_ = static_cast<int>(std::min<int64_t>(slices_, most));
  next_slice_ = 0;
  // The thread that delivers takes slices too.
  ShareWork([self = shared_from_this()] { self->SendSlices(); }, threads_ - 1);
}

// Sends a pinned source as it is. Returns false if the source must be staged instead.
bool Transfer::SendPinned() {
  // For a single chunk, staging is quicker than waiting for a direct copy to end.
  const std::byte* from = chunks_.size() > 1 ? source_->Verbatim() : nullptr;
  try {
    if (from) pinned_copy_ = device_.SendPinned(from, to_, source_->bytes());
  } catch (const std::exception& error) {
    Fail(error);
  }
  if (!pinned_copy_ && !failed_) return false;
  next_slice_ = slices_;
  return true;
}

void Transfer::SendSlices() {
  if (next_slice_ >= slices_) return;
  const ScopedExactFloats exact;
  ++senders_;
  try {
    for (int64_t slice; !failed_ && (slice = next_slice_++) < slices_;) SendSlice(slice);
  } catch (const std::exception& error) {
    Fail(error);
  }
  --senders_;
  // Not left to `End`, which may come only after a transfer that needs these buffers.
  if (failed_ && senders_ == 0) DropBuffers();
}

void Transfer::DropBuffers() {
  std::lock_guard lock(mutex_);
  for (Chunk& chunk : chunks_) chunk.buffer.reset();
  busy_.reset();
}

void Transfer::SendSlice(int64_t slice) {
  const int64_t begin = slice * tiles_per_slice_;
  const int64_t end = std::min(begin + tiles_per_slice_, tiling_.count());
  const int64_t number = begin / tiles_per_chunk_, chunk_begin = number * tiles_per_chunk_;
  const int64_t chunk_end = std::min(chunk_begin + tiles_per_chunk_, tiling_.count());
  const int64_t offset = tiling_.Offset(chunk_begin);
  Chunk& chunk = chunks_[number];
  if (begin == chunk_begin) {
    chunk.buffer = device_.Lease(failed_);
    chunk.leased = true;
  }
  WaitUntil([&] { return chunk.leased || failed_; });
  if (failed_) return;
  const int64_t on_core = NanosecondsOnCore();
  const auto started = Clock::now();
  tiling_.Stage(begin, end, chunk.buffer->data + (tiling_.Offset(begin) - offset));
  const int64_t took = std::chrono::nanoseconds(Clock::now() - started).count();
  // Only time off the core counts. Page faults slow a slice too, but fewer threads would not help.
  if (took > kHoldUpNanoseconds && took - (NanosecondsOnCore() - on_core) > kHoldUpNanoseconds) {
    held_up_ = true;
  }
  for (int64_t slowest = slowest_nanoseconds_; slowest < took;) {
    slowest_nanoseconds_.compare_exchange_weak(slowest, took);
  }
  if ((chunk.staged_tiles += end - begin) < chunk_end - chunk_begin) return;
  // A chunk keeps to one stream, so a second copy of it cannot overtake the first.
  device_.Send(*chunk.buffer, to_ + offset, tiling_.Offset(chunk_end) - offset,
               only_stream_.value_or(device_.side_stream(number)));
  chunk.buffer.reset();
  if (++sent_chunks_ == chunks_.size()) busy_.reset();
}

void Transfer::FinishSlices() {
  SendSlices();
  WaitUntil([this] { return senders_ == 0; });
  ThrowIfFailed();
}

void Transfer::RecordThreadStats() const {
  ++stats.transfers;
  stats.threads += threads_;
  stats.slowest_slice_nanoseconds += slowest_nanoseconds_;
  if (!held_up_) return;
  ++stats.hold_ups;
  ReportHoldUp();
}

void Transfer::CopyTo(std::byte* out, Stream stream) {
  if (!landing_) {
    if (chunks_.size() == 1) {
      only_stream_ = stream;
    } else {
      device_.Fork(stream);
    }
    Start(out);
  }
  FinishSlices();
  if (threads_ > 0) RecordThreadStats();
  if (const ScopedExactFloats exact; source_->Revise()) {
    Start(to_);
    FinishSlices();
  }
  if (!only_stream_) device_.Join(stream);
  if (landing_) device_.EmptyLanding(*landing_, out, source_->bytes(), stream);
}

void Transfer::Deliver(void* out, int64_t bytes, Stream stream) {
  {
    std::lock_guard lock(mutex_);
    if (state_ != State::kWaiting) throw std::runtime_error("the upload is already over");
    state_ = State::kDelivering;
  }
  try {
    if (bytes != source_->bytes()) throw std::logic_error("the upload does not fit its result");
    CopyTo(static_cast<std::byte*>(out), stream);
  } catch (const std::exception& error) {
    Fail(error);
    End();
    throw;
  }
  End();
}

void Transfer::Fail(const std::exception& error) {
  std::lock_guard lock(mutex_);
  if (failed_) return;
  error_ = error.what();
  out_of_range_ = dynamic_cast<const std::range_error*>(&error);
  failed_ = true;
}

void Transfer::ThrowIfFailed() const {
  if (!failed_) return;
  if (out_of_range_) throw std::range_error(error_);
  throw std::runtime_error(error_);
}

void Transfer::End() {
  if (failed_) {
    WaitUntil([this] { return senders_ == 0; });
    DropBuffers();
    // Queued copies must not outlive our hold on the memory that they write.
    device_.Drain();
  }
  if (landing_) device_.ReleaseLanding(*landing_);
  std::lock_guard lock(mutex_);
  if (failed_) pinned_copy_.reset();
  state_ = State::kOver;
  over_.notify_all();
}

bool Transfer::AwaitDelivery(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  if (!over_.wait_for(lock, timeout, [this] { return state_ == State::kOver; })) return false;
  ThrowIfFailed();
  AwaitPinnedCopy();
  return true;
}

// Call it under the lock. `Deliver` does not, so that XLA can queue more work while the copy runs.
void Transfer::AwaitPinnedCopy() {
  if (pinned_copy_) device_.AwaitPinned(*std::exchange(pinned_copy_, std::nullopt));
  busy_.reset();
}

void Transfer::Cancel() {
  std::unique_lock lock(mutex_);
  if (state_ == State::kOver) return AwaitPinnedCopy();
  const bool waiting = std::exchange(state_, State::kDelivering) == State::kWaiting;
  lock.unlock();
  Fail(std::runtime_error("the upload was cancelled"));
  if (waiting) return End();
  lock.lock();
  over_.wait(lock, [this] { return state_ == State::kOver; });
  AwaitPinnedCopy();
}

}  // namespace qdp
