#include "transfer.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "workers.h"

namespace qdp {
namespace {

// A smaller transfer gets smaller chunks, so that the bus starts before staging ends.
constexpr int kChunksPerThread = 2;

int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace

Transfer::Transfer(Device& device, std::unique_ptr<Source> source)
    : device_(device), source_(std::move(source)) {
  const int64_t chunk_bytes = std::clamp(source_->bytes() / (kChunksPerThread * StagingThreads()),
                                         kMinChunkBytes, kMaxChunkBytes);
  const int64_t chunk_size = chunk_bytes / SizeOf(source_->type);
  rows_per_chunk_ = std::max<int64_t>(1, chunk_size / std::max<int64_t>(1, source_->row_size));
  chunks_per_row_ = DivideUp(source_->row_size, chunk_size);
  chunks_ = DivideUp(source_->rows, rows_per_chunk_) * chunks_per_row_;
}

void Transfer::StartEarly() {
  if (source_->bytes() <= kLandingBytes) landing_ = device_.AcquireLanding();
  if (landing_) Start(landing_->data);
}

void Transfer::Start(std::byte* to) {
  {
    std::lock_guard lock(mutex_);
    to_ = to;
    next_chunk_ = 0;
  }
  ShareWork([self = shared_from_this()] { self->SendChunks(); },
            static_cast<int>(std::min<int64_t>(chunks_, StagingThreads())));
}

void Transfer::SendChunks() {
  std::unique_lock lock(mutex_);
  while (!error_ && next_chunk_ < chunks_) {
    const int64_t chunk = next_chunk_++;
    std::byte* const to = to_;
    ++sending_;
    lock.unlock();
    std::exception_ptr error;
    try {
      // A chunk keeps to one stream, so a second copy of it cannot overtake the first.
      SendChunk(chunk, to, device_.side_stream(chunk));
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (!error_) error_ = std::move(error);
    --sending_;
  }
  if (sending_ == 0) changed_.notify_all();
}

void Transfer::SendChunk(int64_t chunk, std::byte* to, Stream stream) {
  const int64_t row_size = source_->row_size;
  const int64_t row = chunk / chunks_per_row_ * rows_per_chunk_, piece = chunk % chunks_per_row_;
  const int64_t begin = row_size * piece / chunks_per_row_;
  const int64_t end = row_size * (piece + 1) / chunks_per_row_;
  const int64_t first = row * row_size + begin;
  const int64_t count = std::min(rows_per_chunk_, source_->rows - row) * (end - begin);
  device_.Send(*source_, first, count, to + first * SizeOf(source_->type), stream);
}

void Transfer::FinishChunks() {
  SendChunks();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return sending_ == 0; });
  if (error_) std::rethrow_exception(error_);
}

void Transfer::Route(std::byte* out, Stream stream) {
  if (!landing_) {
    // Waking workers and ordering streams would take longer than one chunk does.
    if (chunks_ == 1) return SendChunk(0, out, stream);
    device_.Fork(stream);
    Start(out);
  }
  FinishChunks();
  if (source_->Revise()) {
    Start(landing_ ? landing_->data : out);
    FinishChunks();
  }
  device_.Join(stream);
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
    Route(static_cast<std::byte*>(out), stream);
  } catch (...) {
    End(std::current_exception());
    throw;
  }
  End(nullptr);
}

void Transfer::End(std::exception_ptr error) {
  std::unique_lock lock(mutex_);
  error_ = std::move(error);
  changed_.wait(lock, [this] { return sending_ == 0; });
  // Queued copies must not outlive our hold on the memory that they write.
  if (error_) device_.Drain();
  if (landing_) device_.ReleaseLanding(*landing_);
  state_ = State::kOver;
  changed_.notify_all();
}

bool Transfer::AwaitDelivery(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, timeout, [this] { return state_ == State::kOver; })) return false;
  if (error_) std::rethrow_exception(error_);
  return true;
}

void Transfer::Cancel() {
  std::unique_lock lock(mutex_);
  if (state_ == State::kOver) return;
  const auto cancelled = std::make_exception_ptr(std::runtime_error("the upload was cancelled"));
  if (state_ == State::kWaiting) {
    state_ = State::kDelivering;
    lock.unlock();
    return End(cancelled);
  }
  if (!error_) error_ = cancelled;
  changed_.wait(lock, [this] { return state_ == State::kOver; });
}

}  // namespace qdp
