// One source on its way to one device buffer, chunk by chunk.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>

#include "device.h"
#include "source.h"

namespace qdp {

class Transfer : public std::enable_shared_from_this<Transfer> {
 public:
  Transfer(Device& device, std::unique_ptr<Source> source);

  // Starts copying to a landing buffer, if the source fits one and one is free. Call it before
  // any other thread knows of the transfer.
  void StartEarly();

  // Arranges that `out` holds the source for whatever is queued on `stream` next. On return,
  // also by an exception, the source is no longer read.
  void Deliver(void* out, int64_t bytes, Stream stream);

  // Whether `Deliver` has returned. Rethrows what it threw.
  bool AwaitDelivery(std::chrono::milliseconds timeout);

  // Stops the transfer, at any stage. On return the source is no longer read.
  void Cancel();

 private:
  enum class State { kWaiting, kDelivering, kOver };

  void Start(std::byte* to);
  void SendChunks();
  void SendChunk(int64_t chunk, std::byte* to, Stream stream);
  void FinishChunks();
  void Route(std::byte* out, Stream stream);
  void End(std::exception_ptr error);

  Device& device_;
  const std::unique_ptr<Source> source_;
  int64_t rows_per_chunk_;
  int64_t chunks_per_row_;
  int64_t chunks_;
  std::optional<Landing> landing_;

  std::mutex mutex_;
  std::condition_variable changed_;
  State state_ = State::kWaiting;
  std::byte* to_ = nullptr;
  int64_t next_chunk_ = 0;
  int sending_ = 0;
  std::exception_ptr error_;
};

}  // namespace qdp
