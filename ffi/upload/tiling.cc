#include "tiling.h"

#include <algorithm>
#include <cstring>

// Sanitizers do not see streaming stores.
#if defined(__SSE2__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define QDP_STREAMING_STORES
#include <emmintrin.h>
#endif

namespace qdp {
namespace {

// Column-major data is fast to read only many rows at a time.
constexpr int64_t kColumnMajorTileBytes = 2 << 20;

// A GPU is slow to read what is still in a core's own cache, as all of a small transfer would be,
// so that is streamed past the caches. A large one leaves them in time, and is faster without.
constexpr int64_t kMaxStreamedBytes = 32 << 20;

void StreamOut(std::byte* to, const std::byte* from, int64_t bytes) {
  int64_t done = 0;
#ifdef QDP_STREAMING_STORES
  done = std::min<int64_t>(bytes, -reinterpret_cast<uintptr_t>(to) % sizeof(__m128i));
  std::memcpy(to, from, done);
  for (; done + int64_t{sizeof(__m128i)} <= bytes; done += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
  }
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace

Tiling::Tiling(Source& source)
    : source_(source),
      element_size_(SizeOf(source.type)),
      max_bytes_(source.IsColumnMajor() ? kColumnMajorTileBytes : kTileBytes),
      streams_(max_bytes_ == kTileBytes && source.bytes() <= kMaxStreamedBytes),
      rows_per_tile_(std::max<int64_t>(1, max_bytes_ / element_size_ / source.row_size)),
      tiles_per_row_(DivideUp(source.row_size * element_size_, max_bytes_)),
      count_(DivideUp(source.rows, rows_per_tile_) * tiles_per_row_) {}

int64_t Tiling::First(int64_t tile) const {
  const int64_t row = std::min(source_.rows, tile / tiles_per_row_ * rows_per_tile_);
  return row * source_.row_size + tile % tiles_per_row_ * (max_bytes_ / element_size_);
}

void Tiling::Stage(int64_t begin, int64_t end, std::byte* out) const {
  if (!streams_ && source_.StagesAnyRun()) {
    return source_.Stage(First(begin), First(end) - First(begin), out);
  }
  alignas(64) std::byte cached[kTileBytes];
  for (int64_t tile = begin, first = First(begin); tile < end; ++tile) {
    const int64_t count = First(tile + 1) - first;
    if (!streams_) {
      source_.Stage(first, count, out);
    } else if (!source_.StageStreaming(first, count, out)) {
      source_.Stage(first, count, cached);
      StreamOut(out, cached, count * element_size_);
    }
    first += count;
    out += count * element_size_;
  }
#ifdef QDP_STREAMING_STORES
  _mm_sfence();
#endif
}

}  // namespace qdp
