// The functions that qdp_jax/_upload/native.py calls through ctypes.
#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "exchange.h"
#include "stats.h"
#include "waiting.h"

#define QDP_EXPORT extern "C" [[gnu::visibility("default")]]

namespace qdp {
namespace {

enum Status { kDone, kPending, kFailed, kOutOfRange };

thread_local std::string last_error;

template <typename Function>
int Guarded(Function function) {
  try {
    function();
    return kDone;
  } catch (const std::exception& error) {
    last_error = error.what();
    return dynamic_cast<const std::range_error*>(&error) ? kOutOfRange : kFailed;
  }
}

// An array is described by its address, type, whether it is byte-swapped, its rank, and then the
// size and stride of each axis. Moves `words` past it.
View ParseView(const int64_t*& words) {
  const int64_t* header = std::exchange(words, words + 4);
  std::vector<Axis> axes(header[3]);
  for (Axis& axis : axes) axis = {words[0], words[1]}, words += 2;
  return View(reinterpret_cast<const std::byte*>(header[0]), static_cast<Type>(header[1]),
              header[2], axes);
}

}  // namespace

QDP_EXPORT const char* qdp_last_error() { return last_error.c_str(); }

QDP_EXPORT int qdp_load_driver(int platform) {
  return Guarded([&] { Driver::Get(static_cast<Platform>(platform)); });
}

QDP_EXPORT int qdp_post(SlotAddress address, const int64_t* words, int64_t count, int64_t row_size,
                        int type, int narrowing, bool early) {
  return Guarded([&] {
    std::vector<View> blocks;
    while (count--) blocks.push_back(ParseView(words));
    Post(address,
         std::make_unique<BlockSource>(std::move(blocks), row_size, static_cast<Type>(type),
                                       static_cast<Narrowing>(narrowing)),
         early);
  });
}

QDP_EXPORT int qdp_await_delivery(SlotAddress address, int milliseconds) {
  bool over = true;
  const int status = Guarded(
      [&] { over = Posted(address)->AwaitDelivery(std::chrono::milliseconds(milliseconds)); });
  return over ? status : kPending;
}

QDP_EXPORT int qdp_pin_word(SlotAddress address, int32_t** word) {
  return Guarded([&] { *word = DeviceOf(address).PinWord(); });
}

// The word's value once it is no longer `blank`, or when the time is up.
QDP_EXPORT int32_t qdp_watch_word(const int32_t* word, int32_t blank, int milliseconds) {
  const auto end = Clock::now() + std::chrono::milliseconds(milliseconds);
  int32_t value = blank;
  const auto changed = [&] { return (value = __atomic_load_n(word, __ATOMIC_ACQUIRE)) != blank; };
  // Spins first, since even a short sleep can last longer than a batch takes.
  if (!SpinUntil(std::chrono::milliseconds(2), changed)) {
    WaitUntil([&] { return changed() || Clock::now() > end; });
  }
  return value;
}

QDP_EXPORT int qdp_withdraw(SlotAddress address) {
  return Guarded([&] { Withdraw(address); });
}

// For the rest of the calling thread's life, so that it covers XLA's own calls too.
QDP_EXPORT int qdp_ignore_captures(SlotAddress address) {
  return Guarded([&] { DeviceOf(address).IgnoreOthersCaptures(); });
}

QDP_EXPORT int qdp_read_back(SlotAddress address, void* to, const void* from, int64_t bytes) {
  return Guarded([&] { DeviceOf(address).ReadBack(to, from, bytes); });
}

QDP_EXPORT int qdp_add_table(int32_t id, int64_t rows, int64_t stride, const int64_t* first_row) {
  return Guarded([&] { AddTable(id, {{rows, stride}, ParseView(first_row)}); });
}

QDP_EXPORT int qdp_remove_table(int32_t id) {
  return Guarded([&] { RemoveTable(id); });
}

QDP_EXPORT void qdp_stats(int64_t* out) {
  out[0] = stats.bytes;
  out[1] = stats.busy_nanoseconds;
  out[2] = stats.pool_waits;
  out[3] = stats.pinned_bytes;
}

// In the order of `Counters` in qdp_jax/_upload/diagnostics.py.
QDP_EXPORT void qdp_counters(int64_t* out) {
  out[0] = stats.unstaged_bytes;
  out[1] = stats.transfers;
  out[2] = stats.threads;
  out[3] = stats.hold_ups;
  out[4] = stats.slowest_slice_nanoseconds;
  out[5] = stats.busy_nanoseconds;
}

}  // namespace qdp
