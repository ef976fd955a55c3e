// Matrices and direct rotations. Only kernels.cc includes this.
//
// The vectors that a gate mixes are an orbit. Their lanes are lined up as they are loaded, so that
// each lane holds one group of the amplitudes that meet.
#pragma once

#include "vectors.h"

namespace qdp::circuits {
namespace {

template <typename Real>
QDP_INLINE Vector<Turns<Real>> LaneWords(const DirectPass& pass) {
  Vector<Turns<Real>> words = {};
  for (int lane = 0; lane < kLanes<Real>; ++lane) words[lane] = pass.lane_words[lane];
  return words;
}

// Calls `function(j, word, is_met)` for the first vector of each orbit in which some lane meets the
// controls.
template <typename Real, typename Function>
QDP_INLINE void ForEachOrbit(const DirectPass& pass, Words words, int bits, Function function) {
  const Vector<Turns<Real>> lane_words = LaneWords<Real>(pass);
  const size_t pivots = pass.pivots, size = size_t{1} << bits;
  const uint32_t controls = pass.controls, vector_controls = pass.vector_controls;
  for (size_t j = 0; j < size; j = ((j | pivots) + 1) & ~pivots) {
    const uint32_t word = words.words[j] ^ words.flip;
    if (!(word & vector_controls)) function(j, word, ((lane_words ^ word) & controls) == 0);
  }
}

template <typename Real>
QDP_INLINE Complex<Real> Moved(const Exchange<Real>& exchange, Complex<Real> value) {
  return {exchange(value.re), exchange(value.im)};
}

template <typename T>
QDP_INLINE T* Advanced(T* array, size_t bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(array) + bytes);
}

// Keeps a pair in registers, where the compiler would load it again for each use.
template <typename Real>
QDP_INLINE Complex<Real> Held(Complex<Real> value) {
#ifdef __AVX512F__
  asm("" : "+v"(value.re), "+v"(value.im));
#endif
  return value;
}

template <typename Real, bool kIsReal, bool kBackward>
void RotatePairs(const DirectPass& pass, Words words, const Real* given, Block<Real> block,
                 Real factor, Real* sum) {
  const Complex<Real> phasor = PairAt(given, 0);
  const Vector<Real> zero = {}, one = zero + 1;
  const Vector<Real> lane_signs = (LaneWords<Real>(pass) & 1) != 0 ? -one : one;
  const Exchange<Real> exchange(pass.lanes[1]);
  const size_t flip = pass.vectors[1];
  Vector<Real> gradient = {};
  ForEachOrbit<Real>(pass, words, block.bits, [&](size_t j, uint32_t word, auto is_met) {
    const Vector<Real> sign = is_met ? (word & 1 ? -lane_signs : lane_signs) : zero;
    const Vector<Real> cosine = is_met ? phasor.re : one, sine = sign * phasor.im;
    const auto turn = [&](Real* array, Complex<Real> a, Complex<Real> b) {
      Complex<Real> first, second;
      if constexpr (kIsReal) {
        first = {cosine * a.re + sine * b.re, cosine * a.im + sine * b.im};
        second = {cosine * b.re - sine * a.re, cosine * b.im - sine * a.im};
      } else {
        first = {cosine * a.re - sine * b.im, cosine * a.im + sine * b.re};
        second = {cosine * b.re - sine * a.im, cosine * b.im + sine * a.re};
      }
      SetPair(array, j ^ flip, Moved(exchange, second));
      SetPair(array, j, first);
    };
    const Complex<Real> a = PairAt(block.state, j);
    const Complex<Real> b = Moved(exchange, PairAt(block.state, j ^ flip));
    turn(block.state, a, b);
    if constexpr (kBackward) {
      const Complex<Real> u = PairAt(block.cotangent, j);
      const Complex<Real> v = Moved(exchange, PairAt(block.cotangent, j ^ flip));
      if constexpr (kIsReal) {
        gradient += sign * (u.re * b.re + u.im * b.im - v.re * a.re - v.im * a.im);
      } else {
        gradient += sign * (u.im * b.re - u.re * b.im + v.im * a.re - v.re * a.im);
      }
      turn(block.cotangent, u, v);
    }
  });
  // Within one vector, each pair of lanes has been counted from both ends.
  if constexpr (kBackward) *Vectors(sum) += gradient * (flip ? factor : factor / 2);
}

template <typename Real>
void RotateDirectly(const DirectPass& pass, Words words, const Real* phasor, Block<Real> block,
                    Real factor, Real* sum) {
  WithFlag(pass.changes[1], [&](auto is_real) {
    WithFlag(block.cotangent, [&](auto is_backward) {
      RotatePairs<Real, decltype(is_real)::value, is_backward>(pass, words, phasor, block, factor,
                                                               sum);
    });
  });
}

template <typename Real>
void Align(const DirectPass& pass, Real* matrix) {
  const int side = 1 << pass.targets;
  const Vector<Turns<Real>> lane_words = LaneWords<Real>(pass);
  for (int bit = 1; bit < side; bit *= 2) {
    const auto is_set = (lane_words & bit) != 0;
    for (int row = 0; row < side; row = ((row | bit) + 1) & ~bit) {
      Vector<Real>* low = Vectors(matrix) + 2 * side * row;
      Vector<Real>* high = low + 2 * side * bit;
      for (int k = 0; k < 2 * side; ++k) {
        const Vector<Real> old_low = low[k], old_high = high[k];
        low[k] = is_set ? old_high : old_low;
        high[k] = is_set ? old_low : old_high;
      }
    }
  }
}

// A small matrix has its side and its orbit as constants, which unroll the loops. Else they are 0.
template <typename Real, int kSide, int kOrbit, bool kMovesLanes, bool kHasControls>
void TransformAs(const DirectPass& pass, Words words, const Real* matrix, Block<Real> block,
                 Real* gradient) {
  constexpr int kRoom = kSide ? kSide : 1 << kMostTargets;
  const int side = kSide ? kSide : 1 << pass.targets, orbit = kSide ? kOrbit : pass.orbit;
  Exchange<Real> exchanges[kRoom];
  // In bytes, so that an address takes one XOR.
  constexpr size_t kPairBytes = 2 * kBytes;
  size_t vectors[kRoom], changes[kRoom];
  for (int k = 0; k < side; ++k) {
    exchanges[k] = Exchange<Real>(pass.lanes[k]);
    vectors[k] = pass.vectors[k] * kPairBytes;
    changes[k] = pass.changes[k] * side * kPairBytes;
  }
  const Vector<Real> zero = {};

  ForEachOrbit<Real>(pass, words, block.bits, [&](size_t j, uint32_t word, auto is_met) QDP_ALWAYS {
    const auto moved = [&](Complex<Real> value, int k) QDP_ALWAYS {
      return kMovesLanes && k ? Moved(exchanges[k], value) : value;
    };
    size_t first = j * kPairBytes, first_row = (word & (side - 1)) * side * kPairBytes;
    const auto at = [&](Real* array, int k)
                        QDP_ALWAYS { return Advanced(array, k ? first ^ vectors[k] : first); };
    const auto row_of = [&](auto* array, int k) QDP_ALWAYS {
      return Advanced(array, k ? first_row ^ changes[k] : first_row);
    };
    // Past the orbit, each value is one of its own with other lanes.
    const auto complete = [&](Complex<Real>* values) QDP_ALWAYS {
      QDP_UNROLL_SMALL for (int k = orbit; k < side; ++k) {
        values[k] = moved(values[k & (orbit - 1)], k & -orbit);
      }
    };
    const auto load = [&](Real* array, Complex<Real>* values) QDP_ALWAYS {
      Forget(first);
      QDP_UNROLL_SMALL for (int k = 0; k < orbit; ++k) {
        values[k] = moved(PairAt(at(array, k), 0), k);
      }
      complete(values);
    };
    const auto apply = [&](const Complex<Real>* values, Complex<Real>* sums, Real* to) QDP_ALWAYS {
      Forget(first_row);
      // The rows are the inner loop, so that no sum waits for its last term.
      QDP_UNROLL_SMALL for (int k = 0; k < side; ++k) {
        QDP_UNROLL_SMALL for (int out = 0; out < orbit; ++out) {
          const Complex<Real> entry = Held(PairAt(row_of(matrix, out), k)), x = values[out ^ k];
          if (k == 0) {
            sums[out] = Times(entry, x);
          } else {
            sums[out].re = sums[out].re + entry.re * x.re - entry.im * x.im;
            sums[out].im = sums[out].im + entry.re * x.im + entry.im * x.re;
          }
        }
      }
      Forget(first);
      QDP_UNROLL_SMALL for (int out = 0; out < orbit; ++out) {
        if (kHasControls) {
          sums[out].re = is_met ? sums[out].re : values[out].re;
          sums[out].im = is_met ? sums[out].im : values[out].im;
        }
        SetPair(at(to, out), 0, moved(sums[out], out));
      }
    };

    Complex<Real> given[kRoom], states[kRoom];
    load(block.state, given);
    apply(given, states, block.state);
    if (!block.cotangent) return;
    load(block.cotangent, given);
    if (gradient) {
      complete(states);
      Forget(first_row);
      QDP_UNROLL_SMALL for (int out = 0; out < orbit; ++out) {
        Real* row = row_of(gradient, out);
        Complex<Real> u = given[out];
        if (kHasControls) u = {is_met ? u.re : zero, is_met ? u.im : zero};
        QDP_UNROLL_SMALL for (int k = 0; k < side; ++k) {
          const Complex<Real> sum = PairAt(row, k), x = states[out ^ k];
          SetPair<Real>(row, k,
                        {sum.re + u.re * x.re + u.im * x.im, sum.im + u.im * x.re - u.re * x.im});
        }
      }
    }
    apply(given, states, block.cotangent);
  });
}

template <typename Real, int kSide, int kOrbit = kSide>
void TransformSmall(const DirectPass& pass, Words words, const Real* matrix, Block<Real> block,
                    Real* gradient) {
  if constexpr (kOrbit > 1) {
    if (pass.orbit < kOrbit) {
      return TransformSmall<Real, kSide, kOrbit / 2>(pass, words, matrix, block, gradient);
    }
  }
  if (pass.controls != pass.vector_controls) {
    TransformAs<Real, kSide, kOrbit, true, true>(pass, words, matrix, block, gradient);
  } else if (kOrbit < kSide || pass.lanes[1] || pass.lanes[kSide - 1]) {
    TransformAs<Real, kSide, kOrbit, true, false>(pass, words, matrix, block, gradient);
  } else {
    TransformAs<Real, kSide, kSide, false, false>(pass, words, matrix, block, gradient);
  }
}

template <typename Real>
void Transform(const DirectPass& pass, Words words, const Real* matrix, Block<Real> block,
               Real factor, Real* sums, Real* work) {
  const int count = 2 << 2 * pass.targets;
  Real* gradient = sums ? work : nullptr;
  if (gradient) __builtin_memset(gradient, 0, count * kBytes);
  if (pass.targets == 1) {
    TransformSmall<Real, 2>(pass, words, matrix, block, gradient);
  } else if (pass.targets == 2) {
    TransformSmall<Real, 4>(pass, words, matrix, block, gradient);
  } else {
    TransformAs<Real, 0, 0, true, true>(pass, words, matrix, block, gradient);
  }
  if (!gradient) return;
  Align(pass, gradient);
  for (int k = 0; k < count; ++k) Vectors(sums)[k] += Vectors(gradient)[k] * factor;
}

}  // namespace
}  // namespace qdp::circuits
