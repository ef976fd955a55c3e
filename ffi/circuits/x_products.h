// Rotations about products of X. Only kernels.cc includes this.
//
// exp(iφ X) pairs each amplitude with the one at its index XOR the mask. It mixes a real part only
// with the partner's imaginary part, so the reals fall into two halves that never meet. A pass
// takes one half at a time, and so holds twice as many amplitudes in the registers.
#pragma once

#include "vectors.h"

namespace qdp::circuits {
namespace {

// At most half of the registers hold values. A backward pass needs more for its gradients.
constexpr int kForwardTerms = kRegisters == 32 ? 4 : 3, kBackwardTerms = 3;

// A real part and its partner's imaginary part, after the rotation.
template <typename Real, bool kFactored>
QDP_INLINE void Turn(Complex<Real> phasor, Vector<Real>& re, Vector<Real>& im) {
  const Vector<Real> old_re = re, old_im = im;
  if constexpr (kFactored) {
    re = old_re - phasor.im * old_im;
    im = old_im + phasor.im * old_re;
  } else {
    re = phasor.re * old_re - phasor.im * old_im;
    im = phasor.re * old_im + phasor.im * old_re;
  }
}

// `values[k]` is a real part where the parity of k is `kHalf`, and an imaginary part elsewhere.
template <typename Real, int kTerms, bool kFactored, int kHalf>
QDP_INLINE void TurnAll(const Complex<Real>* phasors, Vector<Real>* values) {
  QDP_UNROLL for (int term = 0; term < kTerms; ++term) {
    QDP_UNROLL for (int k = 0; k < 1 << kTerms; ++k) {
      if (IsOdd(k) == kHalf) Turn<Real, kFactored>(phasors[term], values[k], values[k ^ 1 << term]);
    }
  }
}

// For terms that pair different vectors. Their lanes are lined up as they are loaded.
template <typename Real, int kTerms, bool kFactored, bool kMovesLanes, bool kBackward>
void RotateVectors(const XPass& pass, const Real* given, Block<Real> block, Real factor,
                   Real* sums) {
  constexpr int kCount = 1 << kTerms;
  Complex<Real> phasors[kTerms];
  QDP_UNROLL for (int term = 0; term < kTerms; ++term) phasors[term] = PairAt(given, term);
  size_t offsets[kCount] = {};
  uint32_t lanes[kCount] = {};
  Exchange<Real> exchanges[kCount];
  QDP_UNROLL for (int k = 1; k < kCount; ++k) {
    const int term = __builtin_ctz(k), rest = k & (k - 1);
    offsets[k] = offsets[rest] ^ (2 * size_t{pass.vectors[term]} + 1) * kBytes;
    lanes[k] = lanes[rest] ^ pass.lanes[term];
    if (kMovesLanes) exchanges[k] = Exchange<Real>(lanes[k]);
  }
  Vector<Real> gradients[kTerms] = {};

  const auto rotate_half = [&](auto half, size_t first) QDP_ALWAYS {
    const auto at = [&](Real* array, int k) QDP_ALWAYS {
      return reinterpret_cast<Vector<Real>*>(reinterpret_cast<char*>(array) + (first ^ offsets[k]));
    };
    const auto moved = [&](Vector<Real> values, int k)
                           QDP_ALWAYS { return kMovesLanes && k ? exchanges[k](values) : values; };
    Vector<Real> values[kCount];
    const auto load = [&](Real* array) QDP_ALWAYS {
      Forget(first);
      QDP_UNROLL for (int k = 0; k < kCount; ++k) values[k] = moved(*at(array, k), k);
    };
    const auto turn_and_store = [&](Real* array) QDP_ALWAYS {
      TurnAll<Real, kTerms, kFactored, half>(phasors, values);
      Forget(first);
      QDP_UNROLL for (int k = 0; k < kCount; ++k) { *at(array, k) = moved(values[k], k); }
    };
    load(block.state);
    if constexpr (kBackward) {
      Forget(first);
      // The terms commute, so each one's gradient is the same before all of them.
      QDP_UNROLL for (int k = 0; k < kCount; ++k) {
        const Vector<Real> cotangent = moved(*at(block.cotangent, k), k);
        QDP_UNROLL for (int term = 0; term < kTerms; ++term) {
          if (IsOdd(k) == half) {
            gradients[term] -= cotangent * values[k ^ 1 << term];
          } else {
            gradients[term] += cotangent * values[k ^ 1 << term];
          }
        }
      }
    }
    turn_and_store(block.state);
    if constexpr (kBackward) {
      load(block.cotangent);
      turn_and_store(block.cotangent);
    }
  };

  const size_t pivots = pass.pivots, size = size_t{1} << block.bits;
  for (size_t j = 0; j < size; j = ((j | pivots) + 1) & ~pivots) {
    rotate_half(std::integral_constant<int, 0>{}, 2 * j * kBytes);
    rotate_half(std::integral_constant<int, 1>{}, (2 * j + 1) * kBytes);
  }
  if constexpr (kBackward) {
    for (int term = 0; term < kTerms; ++term) Vectors(sums)[term] += gradients[term] * factor;
  }
}

// For terms that pair the lanes of one vector.
template <typename Real, int kTerms, bool kFactored, bool kBackward>
void RotateLanes(const XPass& pass, const Real* given, Block<Real> block, Real factor, Real* sums) {
  Complex<Real> phasors[kTerms];
  Exchange<Real> exchanges[kTerms];
  QDP_UNROLL for (int term = 0; term < kTerms; ++term) {
    phasors[term] = PairAt(given, term);
    exchanges[term] = Exchange<Real>(pass.lanes[term]);
  }
  Vector<Real> gradients[kTerms] = {};
  const auto partner = [&](Complex<Real> value, int term) QDP_ALWAYS {
    return Complex<Real>{exchanges[term](value.re), exchanges[term](value.im)};
  };
  const auto turned = [&](Complex<Real> value, int term) QDP_ALWAYS {
    Complex<Real> other = partner(value, term);
    Turn<Real, kFactored>(phasors[term], value.re, other.im);
    Turn<Real, kFactored>(phasors[term], other.re, value.im);
    return value;
  };
  for (size_t j = 0; j < size_t{1} << block.bits; ++j) {
    Complex<Real> state = PairAt(block.state, j), cotangent{};
    if constexpr (kBackward) cotangent = PairAt(block.cotangent, j);
    QDP_UNROLL for (int term = 0; term < kTerms; ++term) {
      if constexpr (kBackward) {
        const Complex<Real> other = partner(state, term);
        gradients[term] += cotangent.im * other.re - cotangent.re * other.im;
        cotangent = turned(cotangent, term);
      }
      state = turned(state, term);
    }
    SetPair(block.state, j, state);
    if constexpr (kBackward) SetPair(block.cotangent, j, cotangent);
  }
  if constexpr (kBackward) {
    // Each term scales both arrays by the size of its phasor, before the next one's gradient.
    Vector<Real> scale = Vector<Real>{} + factor;
    for (int term = 0; term < kTerms; ++term) {
      Vectors(sums)[term] += gradients[term] * scale;
      const Complex<Real> phasor = phasors[term];
      scale /= phasor.re * phasor.re + phasor.im * phasor.im;
    }
  }
}

template <typename Real, bool kFactored, bool kBackward>
void RotateAs(const XPass& pass, const Real* phasors, Block<Real> block, Real factor, Real* sums) {
  uint32_t lanes = 0;
  for (int term = 0; term < pass.count; ++term) lanes |= pass.lanes[term];
  WithCount<(kBackward ? kBackwardTerms : kForwardTerms)>(pass.count, [&](auto terms) {
    if (!pass.pivots) {
      RotateLanes<Real, terms, kFactored, kBackward>(pass, phasors, block, factor, sums);
    } else if (lanes) {
      RotateVectors<Real, terms, kFactored, true, kBackward>(pass, phasors, block, factor, sums);
    } else {
      RotateVectors<Real, terms, kFactored, false, kBackward>(pass, phasors, block, factor, sums);
    }
  });
}

template <typename Real>
void Rotate(const XPass& pass, const Real* phasors, Block<Real> block, Real factor, Real* sums) {
  WithFlag(pass.is_factored, [&](auto is_factored) {
    WithFlag(block.cotangent, [&](auto is_backward) {
      RotateAs<Real, decltype(is_factored)::value, is_backward>(pass, phasors, block, factor, sums);
    });
  });
}

}  // namespace
}  // namespace qdp::circuits
