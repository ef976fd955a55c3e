#include "convert.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <type_traits>

// Clones let one binary serve every x86-64 processor. The loader picks one before a sanitizer has
// started, so sanitized builds go without.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#include <immintrin.h>
#define QDP_AVX2
#define QDP_VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define QDP_VECTORIZED
#endif

namespace qdp {
namespace {

template <typename T>
T Load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

struct Bool {
  uint8_t byte;
};

template <typename Part>
struct Complex {
  Part real, imag;
};

// float16 and bfloat16, which C++17 lacks.
template <int kFractionBits>
struct Half {
  static constexpr int kBias = (1 << (14 - kFractionBits)) - 1;
  static constexpr uint32_t kInfinity = 0x7fff >> kFractionBits << kFractionBits;

  static constexpr double Power(int exponent) {
    return exponent == 0 ? 1 : exponent > 0 ? 2 * Power(exponent - 1) : Power(exponent + 1) / 2;
  }

  // Rounds to nearest, ties to even.
  static Half Round(double value) {
    constexpr int kDropped = 52 - kFractionBits;
    constexpr double kLeastNormal = Power(1 - kBias), kPerStep = Power(kBias - 1 + kFractionBits);
    const double size = std::fabs(value);
    uint64_t bits = Load<uint64_t>(&size);
    if (size < kLeastNormal) {
      bits = static_cast<uint64_t>(size * kPerStep + 0x1p52 - 0x1p52);
    } else {
      bits += (uint64_t{1} << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
      bits = (bits >> kDropped) - (uint64_t{1023 - kBias} << kFractionBits);
      bits = std::isnan(value) ? 0x7fff : std::min<uint64_t>(bits, kInfinity);
    }
    return {static_cast<uint16_t>(bits | (std::signbit(value) ? 0x8000 : 0))};
  }

  float Widen() const {
    constexpr float kStep = static_cast<float>(Power(1 - kBias - kFractionBits));
    const uint32_t size = bits & 0x7fffu;
    uint32_t wide = (size << (23 - kFractionBits)) + ((127u - kBias) << 23);
    if (size >= kInfinity) wide |= 0x7f800000;
    if (kBias != 127 && size < 1u << kFractionBits) {
      const float subnormal = static_cast<float>(size) * kStep;
      wide = Load<uint32_t>(&subnormal);
    }
    wide |= (bits & 0x8000u) << 16;
    return Load<float>(&wide);
  }

  uint16_t bits;
};

enum Kind { kBoolean, kInteger, kFloat, kComplex };

template <typename T>
constexpr Kind kKind = std::is_integral_v<T> ? kInteger : kFloat;
template <>
constexpr Kind kKind<Bool> = kBoolean;
template <typename Part>
constexpr Kind kKind<Complex<Part>> = kComplex;

// The element as a value that C++ can compute with.
template <typename T>
T Native(T value) {
  return value;
}
int Native(Bool value) { return value.byte != 0; }
template <int kFractionBits>
float Native(Half<kFractionBits> value) {
  return value.Widen();
}

template <typename To, typename From>
To Convert(From value) {
  if constexpr (std::is_arithmetic_v<To>) {
    return static_cast<To>(value);
  } else if constexpr (kKind<To> == kFloat) {
    return To::Round(static_cast<double>(value));
  } else if constexpr (kKind<From> == kComplex) {
    return {Convert<decltype(To::real)>(value.real), Convert<decltype(To::real)>(value.imag)};
  } else {
    return {Convert<decltype(To::real)>(value), 0};
  }
}

// Returns whether every integer fitted.
template <typename From, typename To>
QDP_VECTORIZED bool ConvertRun(const std::byte* __restrict from, To* __restrict to, int64_t count) {
  int misfits = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto value = Native(Load<From>(from + i * sizeof(From)));
    to[i] = Convert<To>(value);
    if constexpr (kKind<To> == kInteger) {
      misfits |= (static_cast<decltype(value)>(to[i]) != value) | ((to[i] > 0) != (value > 0));
    }
  }
  return !misfits;
}

template <typename From, typename To>
void CastRun(const std::byte* from, std::byte* to, int64_t count) {
  if constexpr (std::is_same_v<From, To>) {
    std::memcpy(to, from, count * sizeof(To));
  } else if (!ConvertRun<From>(from, reinterpret_cast<To*>(to), count)) {
    throw std::range_error("an integer does not fit the dtype that it is uploaded as");
  }
}

template <typename Visitor>
auto Visit(Type type, Visitor visit) {
  switch (type) {  // clang-format off
    case Type::kBool: return visit(Bool{});
    case Type::kInt8: return visit(int8_t{});
    case Type::kInt16: return visit(int16_t{});
    case Type::kInt32: return visit(int32_t{});
    case Type::kInt64: return visit(int64_t{});
    case Type::kUint8: return visit(uint8_t{});
    case Type::kUint16: return visit(uint16_t{});
    case Type::kUint32: return visit(uint32_t{});
    case Type::kUint64: return visit(uint64_t{});
    case Type::kFloat16: return visit(Half<10>{});
    case Type::kBfloat16: return visit(Half<7>{});
    case Type::kFloat32: return visit(float{});
    case Type::kFloat64: return visit(double{});
    case Type::kComplex64: return visit(Complex<float>{});
    case Type::kComplex128: return visit(Complex<double>{});
  }  // clang-format on
  throw std::invalid_argument("unknown element type");
}

#ifdef QDP_AVX2
// Unlike three loops over a tile, it keeps reading memory while it writes.
[[gnu::target("avx2")]] float StreamWithAvx2(const std::byte* from, float* to, int64_t count) {
  constexpr int64_t kLanes = 8, kPrefetchBytes = 4096;
  // Streaming stores must be aligned.
  const int64_t head = std::min<int64_t>(
      count, -reinterpret_cast<uintptr_t>(to) % sizeof(__m256) / sizeof(float));
  const int64_t tail = count - (count - head) % kLanes;
  const __m256i magnitude = _mm256_set1_epi32(0x7fffffff);
  __m256i peaks = _mm256_setzero_si256();
  for (int64_t i = head; i < tail; i += kLanes) {
    const std::byte* next = from + i * sizeof(double);
    __builtin_prefetch(next + kPrefetchBytes, 0, 2);
    const auto* wide = reinterpret_cast<const double*>(next);
    const __m256 values = _mm256_set_m128(_mm256_cvtpd_ps(_mm256_loadu_pd(wide + kLanes / 2)),
                                          _mm256_cvtpd_ps(_mm256_loadu_pd(wide)));
    peaks = _mm256_max_epi32(peaks, _mm256_and_si256(magnitude, _mm256_castps_si256(values)));
    _mm256_stream_ps(to + i, values);
  }
  // The lanes' peaks, and then the values at both ends.
  float rest[3 * kLanes] = {};
  _mm256_storeu_ps(rest, _mm256_castsi256_ps(peaks));
  float* next = rest + kLanes;
  for (int64_t i = 0; i < head; ++i) *next++ = to[i] = Load<double>(from + i * sizeof(double));
  for (int64_t i = tail; i < count; ++i) *next++ = to[i] = Load<double>(from + i * sizeof(double));
  return Peak(rest, next - rest);
}
#endif

}  // namespace

int64_t SizeOf(Type type) {
  return Visit(type, [](auto element) -> int64_t { return sizeof element; });
}

Cast FindCast(Type from, Type to) {
  return Visit(from, [to](auto source) {
    using From = decltype(source);
    return Visit(to, [](auto target) -> Cast {
      if constexpr (kKind<From> <= kKind<decltype(target)>) {
        return CastRun<From, decltype(target)>;
      } else {
        throw std::invalid_argument("cannot cast to a lower kind of number");
      }
    });
  });
}

QDP_VECTORIZED float Peak(const float* values, int64_t count) {
  // Magnitudes order as their bits do, with NaN on top, and an integer maximum vectorizes.
  int32_t peak = 0;
  for (int64_t i = 0; i < count; ++i) peak = std::max(peak, Load<int32_t>(values + i) & 0x7fffffff);
  return Load<float>(&peak);
}

StreamingCast FindStreamingCast() {
#ifdef QDP_AVX2
  if (__builtin_cpu_supports("avx2")) return StreamWithAvx2;
#endif
  return nullptr;
}

double ReduceAngle(double angle) {
  // A turn in two parts. The first is short, so that its product with `turns` is exact.
  constexpr double kTurnHigh = 0x1.921fb544p2, kTurnLow = 0x1.0b4611a626331p-32;
  if (std::fabs(angle) < 0x1p20) {
    const double turns = angle / (kTurnHigh + kTurnLow) + 0x1.8p52 - 0x1.8p52;
    return angle - turns * kTurnHigh - turns * kTurnLow;
  }
  return std::atan2(std::sin(angle), std::cos(angle));
}

}  // namespace qdp
