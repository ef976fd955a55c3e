// Vectors as wide as the instruction set that this is compiled for. Only kernels.cc includes it.
//
// All here has internal linkage, and uses no function of the standard library. Otherwise the linker
// could give a processor another instruction set's copy.
#pragma once

#include <utility>

#include "kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define QDP_ALWAYS __attribute__((always_inline))
#define QDP_INLINE inline QDP_ALWAYS
#define QDP_UNROLL _Pragma("GCC unroll 16")
#define QDP_UNROLL_SMALL _Pragma("GCC unroll 4")

namespace qdp::circuits {
namespace {

#if defined(__AVX512F__)
constexpr int kBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kBytes = 16, kRegisters = 32;
#else
constexpr int kBytes = 16, kRegisters = 16;
#endif

template <typename T>
struct VectorOf {
  // XLA's buffers may be less aligned than a vector.
  typedef T Type __attribute__((vector_size(kBytes), aligned(sizeof(T)), may_alias));
};
template <typename T>
using Vector = typename VectorOf<T>::Type;
template <typename T>
constexpr int kLanes = kBytes / sizeof(T);

template <typename T>
QDP_INLINE Vector<T>* Vectors(T* values) {
  return reinterpret_cast<Vector<T>*>(values);
}
template <typename T>
QDP_INLINE const Vector<T>* Vectors(const T* values) {
  return reinterpret_cast<const Vector<T>*>(values);
}

// Makes the compiler work addresses out again, where it would keep them all and run out of room.
QDP_INLINE void Forget(size_t& value) { asm volatile("" : "+r"(value)); }

constexpr bool IsOdd(uint32_t bits) { return __builtin_parity(bits); }

// The lanes `kIndex` of two vectors laid end to end.
template <typename Real, int... kIndex>
QDP_INLINE Vector<Real> Picked(Vector<Real> first, Vector<Real> second) {
#ifdef __clang__
  return __builtin_shufflevector(first, second, kIndex...);
#else
  return __builtin_shuffle(first, second, Vector<Turns<Real>>{kIndex...});
#endif
}

template <typename Real>
using EachLane = std::make_integer_sequence<int, kLanes<Real>>;

template <typename Real, int kFirst, int... kLane>
QDP_INLINE Vector<Real> EveryOther(Vector<Real> first, Vector<Real> second,
                                   std::integer_sequence<int, kLane...>) {
  return Picked<Real, (2 * kLane + kFirst)...>(first, second);
}

template <typename Real, int kHalf, int... kLane>
QDP_INLINE Vector<Real> Interleaved(Vector<Real> even, Vector<Real> odd,
                                    std::integer_sequence<int, kLane...>) {
  constexpr int kCount = kLanes<Real>;
  return Picked<Real, (kLane % 2 * kCount + kHalf * kCount / 2 + kLane / 2)...>(even, odd);
}

template <typename Real, int kMask, int... kLane>
QDP_INLINE Vector<Real> Exchanged(Vector<Real> values, std::integer_sequence<int, kLane...>) {
  return Picked<Real, (kLane ^ kMask)...>(values, values);
}

template <typename Real, int kMask = kLanes<Real> / 2>
QDP_INLINE Real SumOfLanes(Vector<Real> values) {
  if constexpr (kMask == 0) {
    return values[0];
  } else {
    return SumOfLanes<Real, kMask / 2>(values + Exchanged<Real, kMask>(values, EachLane<Real>{}));
  }
}

// Exchanges lane k with lane k ^ mask, for a mask that is known only at run time.
template <typename Real>
class Exchange {
 public:
  Exchange() = default;

#if defined(__AVX2__) || defined(__aarch64__)
  explicit QDP_INLINE Exchange(uint32_t mask) {
    index_ = Counting(EachLane<Unit>{}) ^ static_cast<Unit>(mask * sizeof(Real) / sizeof(Unit));
  }

  QDP_INLINE Vector<Real> operator()(Vector<Real> values) const {
#if defined(__AVX512F__)
    return (Vector<Real>)_mm512_maskz_permutexvar_ps(0xFFFF, (__m512i)index_, (__m512)values);
#elif defined(__AVX2__)
    return (Vector<Real>)_mm256_permutevar8x32_ps((__m256)values, (__m256i)index_);
#else
    return (Vector<Real>)vqtbl1q_u8((uint8x16_t)values, (uint8x16_t)index_);
#endif
  }

 private:
#ifdef __AVX2__
  using Unit = uint32_t;
#else
  using Unit = uint8_t;
#endif
  template <int... kLane>
  static QDP_INLINE Vector<Unit> Counting(std::integer_sequence<int, kLane...>) {
    return Vector<Unit>{kLane...};
  }

  Vector<Unit> index_;
#else
  // Baseline x86-64 has only fixed shuffles.
  explicit QDP_INLINE Exchange(uint32_t mask) : mask_(mask) {}

  QDP_INLINE Vector<Real> operator()(Vector<Real> values) const {
    if (mask_ & 1) values = Exchanged<Real, 1>(values, EachLane<Real>{});
    if constexpr (kLanes < Real >> 2) {
      if (mask_ & 2) values = Exchanged<Real, 2>(values, EachLane<Real>{});
    }
    return values;
  }

 private:
  uint32_t mask_;
#endif
};

// For each mask, 1 or -1 in each lane, by the parity of the bits that the two share.
template <typename T>
struct SignTable {
  constexpr SignTable() : signs{} {
    for (int mask = 0; mask < kLanes<T>; ++mask) {
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        signs[mask][lane] = IsOdd(mask & lane) ? T(-1) : T(1);
      }
    }
  }
  alignas(kBytes) T signs[kLanes<T>][kLanes<T>];
};
template <typename T>
constexpr SignTable<T> kSignTable;

template <typename T>
QDP_INLINE Vector<T> LaneSigns(uint32_t mask) {
  return *Vectors(kSignTable<T>.signs[mask]);
}

template <typename Real>
struct Complex {
  Vector<Real> re, im;
};

template <typename Real>
QDP_INLINE Complex<Real> PairAt(const Real* block, size_t index) {
  return {Vectors(block)[2 * index], Vectors(block)[2 * index + 1]};
}

template <typename Real>
QDP_INLINE void SetPair(Real* block, size_t index, Complex<Real> value) {
  Vectors(block)[2 * index] = value.re;
  Vectors(block)[2 * index + 1] = value.im;
}

template <typename Real>
QDP_INLINE Complex<Real> Times(Complex<Real> a, Complex<Real> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

// Calls `function` with `value`, from 1 to `kMost`, as a constant.
template <int kMost, typename Function>
QDP_INLINE void WithCount(int value, Function function) {
  if constexpr (kMost > 1) {
    if (value < kMost) return WithCount<kMost - 1>(value, function);
  }
  function(std::integral_constant<int, kMost>{});
}

template <typename Function>
QDP_INLINE void WithFlag(bool value, Function function) {
  if (value) {
    function(std::true_type{});
  } else {
    function(std::false_type{});
  }
}

}  // namespace
}  // namespace qdp::circuits
