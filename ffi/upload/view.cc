#include "view.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace qdp {
namespace {

constexpr int64_t kPackedBytes = 4096;

// Few enough that their cache lines stay put while a column-major array is read row after row.
constexpr int64_t kColumnsAtOnce = 16;

// The processor's own prefetcher stops at the end of each page.
constexpr int64_t kPrefetchBytes = 4096, kCacheLineBytes = 64, kStepBytes = 1024;

// A long `memcpy` writes whole cache lines without first reading them, which short steps do not.
constexpr int64_t kLongCopyBytes = 32 << 10;

template <int kSize>
void Pack(const std::byte* from, int64_t stride, int64_t count, std::byte* to) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * kSize, from + i * stride, kSize);
}

template <int kSize>
void SwapBytes(std::byte* data, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += kSize) std::reverse(data + i, data + i + kSize);
}

// Both are indexed by the logarithm of a size.
constexpr decltype(&Pack<1>) kPack[] = {Pack<1>, Pack<2>, Pack<4>, Pack<8>, Pack<16>};
constexpr decltype(&SwapBytes<1>) kSwap[] = {SwapBytes<1>, SwapBytes<2>, SwapBytes<4>,
                                             SwapBytes<8>};

}  // namespace

View::View(const std::byte* data, Type type, bool swapped, const std::vector<Axis>& axes)
    : data_(data), type_(type), element_size_(SizeOf(type)), swapped_(swapped) {
  for (const Axis& axis : axes) {
    size_ *= axis.size;
    if (axis.size == 1) continue;
    if (!axes_.empty() && axes_.back().stride == axis.size * axis.stride) {
      axes_.back() = {axes_.back().size * axis.size, axis.stride};
    } else {
      axes_.push_back(axis);
    }
  }
  if (axes_.empty()) axes_.push_back({1, element_size_});
}

bool View::IsColumnMajor() const {
  return axes_.size() == 2 &&
         std::abs(axes_[1].stride) > std::max(element_size_, std::abs(axes_[0].stride));
}

const std::byte* View::Verbatim(Type as) const {
  const bool is_dense = axes_.size() == 1 && axes_[0].stride == element_size_;
  return is_dense && type_ == as && !swapped_ ? data_ : nullptr;
}

void View::Read(int64_t first, int64_t count, Type to, std::byte* out, int64_t shift) const {
  const Cast cast = FindCast(type_, to);
  const int64_t out_size = SizeOf(to);
  const Axis last = axes_.back();
  while (count > 0) {
    const std::byte* from = data_ + shift;
    int64_t rest = first;
    for (auto axis = axes_.rbegin(); axis != axes_.rend(); ++axis) {
      from += rest % axis->size * axis->stride;
      rest /= axis->size;
    }
    int64_t done = std::min(count, last.size - first % last.size);
    if (IsColumnMajor() && done == last.size) {
      const int64_t rows = count / last.size;
      for (int64_t column = 0; column < last.size; column += kColumnsAtOnce) {
        for (int64_t row = 0; row < rows; ++row) {
          ReadRun(from + row * axes_[0].stride + column * last.stride,
                  std::min(kColumnsAtOnce, last.size - column), cast, out_size,
                  out + (row * last.size + column) * out_size);
        }
      }
      done *= rows;
    } else if (to == type_ && !swapped_ && last.stride == out_size &&
               done * out_size >= kLongCopyBytes) {
      std::memcpy(out, from, done * out_size);
    } else {
      ReadRun(from, done, cast, out_size, out);
    }
    first += done;
    count -= done;
    out += done * out_size;
  }
}

void View::ReadRun(const std::byte* from, int64_t count, Cast cast, int64_t out_size,
                   std::byte* out) const {
  const int64_t stride = axes_.back().stride;
  const int log_size = __builtin_ctzll(element_size_);
  if (stride == element_size_ && !swapped_) {
    if (count * stride < kPrefetchBytes) return cast(from, out, count);
    const int64_t step = kStepBytes >> log_size;
    for (int64_t done = 0; done < count; done += step, from += kStepBytes) {
      for (int64_t line = 0; line < kStepBytes; line += kCacheLineBytes) {
        __builtin_prefetch(from + kPrefetchBytes + line, 0, 2);
      }
      cast(from, out + done * out_size, std::min(step, count - done));
    }
    return;
  }
  const int64_t packed_size = kPackedBytes >> log_size;
  alignas(64) std::byte packed[kPackedBytes];
  for (int64_t done = 0; done < count; done += packed_size) {
    const int64_t size = std::min(packed_size, count - done);
    kPack[log_size](from + done * stride, stride, size, packed);
    if (swapped_) kSwap[log_size - IsComplex(type_)](packed, size * element_size_);
    cast(packed, out + done * out_size, size);
  }
}

}  // namespace qdp
