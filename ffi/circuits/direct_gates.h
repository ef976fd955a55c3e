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

// The loops are unrolled if the matrix's side is `kSide`. For a larger one that is 0.
template <typename Real, int kSide>
void TransformAs(const DirectPass& pass, Words words, const Real* matrix, Block<Real> block,
                 Real* gradient) {
  constexpr int kRoom = kSide ? kSide : 1 << kMostTargets;
  const int side = kSide ? kSide : 1 << pass.targets, orbit = pass.orbit;
  Exchange<Real> exchanges[kRoom];
  uint32_t vectors[kRoom], changes[kRoom], moves_lanes = 0;
  for (int k = 0; k < side; ++k) {
    exchanges[k] = Exchange<Real>(pass.lanes[k]);
    vectors[k] = pass.vectors[k];
    changes[k] = pass.changes[k];
    moves_lanes |= pass.lanes[k];
  }
  const bool has_controls = pass.controls != pass.vector_controls;
  const Vector<Real> zero = {};

  ForEachOrbit<Real>(pass, words, block.bits, [&](size_t j, uint32_t word, auto is_met) {
    const auto moved = [&](Complex<Real> value, int k) __attribute__((always_inline)) {
      return k && moves_lanes ? Moved(exchanges[k], value) : value;
    };
    const auto first_entry = [&](int k) { return ((word ^ changes[k]) & (side - 1)) * side; };
    Complex<Real> values[kRoom];
    const auto load = [&](const Real* array) __attribute__((always_inline)) {
      QDP_UNROLL_SMALL for (int k = 0; k < side; ++k) {
        values[k] = moved(PairAt(array, j ^ vectors[k]), k);
      }
    };
    const auto apply = [&](Real* array) __attribute__((always_inline)) {
      load(array);
      QDP_UNROLL_SMALL for (int out = 0; out < side; ++out) {
        if (out == orbit) break;
        // Four sums, so that none waits for another.
        Complex<Real> by_real = {}, by_imaginary = {};
        QDP_UNROLL_SMALL for (int k = 0; k < side; ++k) {
          const Complex<Real> entry = PairAt(matrix, first_entry(out) + k), x = values[out ^ k];
          by_real = {by_real.re + entry.re * x.re, by_real.im + entry.re * x.im};
          by_imaginary = {by_imaginary.re - entry.im * x.im, by_imaginary.im + entry.im * x.re};
        }
        Complex<Real> sum = {by_real.re + by_imaginary.re, by_real.im + by_imaginary.im};
        if (has_controls) sum = {is_met ? sum.re : values[out].re, is_met ? sum.im : values[out].im};
        SetPair(array, j ^ vectors[out], moved(sum, out));
      }
    };
    apply(block.state);
    if (gradient) {
      load(block.state);
      QDP_UNROLL_SMALL for (int out = 0; out < side; ++out) {
        if (out == orbit) break;
        Complex<Real> u = moved(PairAt(block.cotangent, j ^ vectors[out]), out);
        if (has_controls) u = {is_met ? u.re : zero, is_met ? u.im : zero};
        QDP_UNROLL_SMALL for (int k = 0; k < side; ++k) {
          const size_t place = first_entry(out) + k;
          const Complex<Real> sum = PairAt(gradient, place), x = values[out ^ k];
          SetPair<Real>(gradient, place,
                        {sum.re + u.re * x.re + u.im * x.im, sum.im + u.im * x.re - u.re * x.im});
        }
      }
    }
    if (block.cotangent) apply(block.cotangent);
  });
}

template <typename Real>
void Transform(const DirectPass& pass, Words words, const Real* matrix, Block<Real> block,
               Real factor, Real* sums, Real* work) {
  const int count = 2 << 2 * pass.targets;
  Real* gradient = sums ? work : nullptr;
  if (gradient) __builtin_memset(gradient, 0, count * kBytes);
  if (pass.targets == 1) {
    TransformAs<Real, 2>(pass, words, matrix, block, gradient);
  } else if (pass.targets == 2) {
    TransformAs<Real, 4>(pass, words, matrix, block, gradient);
  } else {
    TransformAs<Real, 0>(pass, words, matrix, block, gradient);
  }
  if (!gradient) return;
  Align(pass, gradient);
  for (int k = 0; k < count; ++k) Vectors(sums)[k] += Vectors(gradient)[k] * factor;
}

}  // namespace
}  // namespace qdp::circuits
