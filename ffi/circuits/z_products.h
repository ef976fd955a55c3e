// Loops over products of Z. Only kernels.cc includes this.
//
// The signed sums of all products are one Walsh transform. It goes three bits at a time, from the
// top, and skips the parts in which no product lies.
#pragma once

#include "vectors.h"

namespace qdp::circuits {
namespace {

constexpr int kMostWalshBits = 4;

// A last round of one bit would cost more to start than to run.
constexpr int TopBits(int bits) { return bits <= kMostWalshBits ? bits : 3; }

// The transform over the top `kBits` bits of 2**kBits runs of `stride` vectors.
template <typename T, int kBits>
void Walsh(Vector<T>* values, size_t stride) {
  constexpr int kCount = 1 << kBits;
  for (size_t j = 0; j < stride; ++j) {
    Vector<T> x[kCount];
    QDP_UNROLL for (int k = 0; k < kCount; ++k) x[k] = values[j + k * stride];
    QDP_UNROLL for (int bit = 0; bit < kBits; ++bit) {
      QDP_UNROLL for (int k = 0; k < kCount; ++k) {
        if (k >> bit & 1) continue;
        const Vector<T> low = x[k], high = x[k + (1 << bit)];
        x[k] = low + high;
        x[k + (1 << bit)] = low - high;
      }
    }
    QDP_UNROLL for (int k = 0; k < kCount; ++k) values[j + k * stride] = x[k];
  }
}

// Only the run `part` of that transform.
template <typename Real, int kBits>
void WalshPart(Vector<Real>* values, size_t stride, uint32_t part) {
  constexpr int kCount = 1 << kBits;
  Real signs[kBits];
  for (int bit = 0; bit < kBits; ++bit) signs[bit] = part >> bit & 1 ? -1 : 1;
  for (size_t j = 0; j < stride; ++j) {
    Vector<Real> x[kCount];
    QDP_UNROLL for (int k = 0; k < kCount; ++k) x[k] = values[j + k * stride];
    QDP_UNROLL for (int bit = 0; bit < kBits; ++bit) {
      const int half = kCount >> (bit + 1);
      QDP_UNROLL for (int k = 0; k < half; ++k) { x[k] = x[2 * k] + signs[bit] * x[2 * k + 1]; }
    }
    values[j + part * stride] = x[0];
  }
}

// The end of the products from `first` on that agree with it above their lowest `bits` bits.
QDP_INLINE const ZProduct* EndOfPart(const ZProduct* first, const ZProduct* end, int bits) {
  const ZProduct* last = first;
  while (last != end && last->vectors >> bits == first->vectors >> bits) ++last;
  return last;
}

// Makes `values[product.vectors]` right for each product. They agree above their lowest `bits`.
template <typename Real>
void TransformTo(const ZProduct* first, const ZProduct* end, int bits, Vector<Real>* values) {
  const int top = TopBits(bits), rest = bits - top;
  Vector<Real>* run = values + (first->vectors >> bits << bits);
  WithCount<kMostWalshBits>(top, [&](auto count) {
    if (EndOfPart(first, end, rest) == end) {
      WalshPart<Real, count>(run, size_t{1} << rest, first->vectors >> rest & ((1 << top) - 1));
    } else {
      Walsh<Real, count>(run, size_t{1} << rest);
    }
  });
  while (rest && first != end) {
    const ZProduct* next = EndOfPart(first, end, rest);
    TransformTo<Real>(first, next, rest, values);
    first = next;
  }
}

// The whole transform of values that are zero but at the products' `vectors`.
template <typename T>
void TransformFrom(const ZProduct* first, const ZProduct* end, int bits, Vector<T>* values) {
  const int top = TopBits(bits), rest = bits - top;
  Vector<T>* run = values + (first->vectors >> bits << bits);
  while (rest && first != end) {
    const ZProduct* next = EndOfPart(first, end, rest);
    TransformFrom<T>(first, next, rest, values);
    first = next;
  }
  WithCount<kMostWalshBits>(top, [&](auto count) { Walsh<T, count>(run, size_t{1} << rest); });
}

template <typename Real>
void Collect(const ZProduct* products, int count, uint32_t base, int bits, Real factor,
             Real* values, Real* sums) {
  if (bits) TransformTo<Real>(products, products + count, bits, Vectors(values));
  for (const ZProduct* product = products; product != products + count; ++product) {
    const Real signed_factor = IsOdd(product->base & base) ? -factor : factor;
    Vectors(sums)[product->slot] +=
        Vectors(values)[product->vectors] * (LaneSigns<Real>(product->lanes) * signed_factor);
  }
}

template <typename Real>
void Spread(const ZProduct* products, int count, uint32_t base, int bits, const Real* weights,
            Real* values) {
  __builtin_memset(values, 0, size_t{kBytes} << bits);
  for (const ZProduct* product = products; product != products + count; ++product) {
    const Vector<Real> weight = Vectors(weights)[product->slot];
    Vectors(values)[product->vectors] +=
        LaneSigns<Real>(product->lanes) * (IsOdd(product->base & base) ? -weight : weight);
  }
  if (bits) TransformFrom<Real>(products, products + count, bits, Vectors(values));
}

// The Taylor series of the cosine, for a `kPower` of 0, or of sin(x) / x, for 1.
template <typename Real, int kPower>
QDP_INLINE Vector<Real> Series(Vector<Real> square, double coefficient = 1) {
  constexpr int kLastPower = sizeof(Real) == 4 ? 9 : 16;
  if constexpr (kPower >= kLastPower) {
    return Vector<Real>{} + static_cast<Real>(coefficient);
  } else {
    const double next = -coefficient / ((kPower + 1) * (kPower + 2));
    return Series<Real, kPower + 2>(square, next) * square + static_cast<Real>(coefficient);
  }
}

// exp(2πi turns), from the nearest quarter turn, at which it is exact.
template <typename Real>
QDP_INLINE Complex<Real> Phasor(Vector<Turns<Real>> turns) {
  using Unsigned = Turns<Real>;
  using Bits = Vector<Unsigned>;
  constexpr int kWidth = 8 * sizeof(Real);
  constexpr Unsigned kQuarter = Unsigned{1} << (kWidth - 2), kHalf = 2 * kQuarter;
  constexpr Real kRadians = 1.5707963267948966 / kQuarter / 4;
  // The top two bits of `rounded` count quarter turns, and shifting them out leaves the rest.
  const Bits rounded = turns + kQuarter / 2;
  const auto rest = (Vector<std::make_signed_t<Unsigned>>)(turns << 2);
  const Vector<Real> angle = __builtin_convertvector(rest, Vector<Real>) * kRadians;
  const Vector<Real> square = angle * angle;
  const Bits cosine = (Bits)Series<Real, 0>(square), sine = (Bits)(Series<Real, 1>(square) * angle);
  const Bits swapped = (cosine ^ sine) & (Bits)((rounded & kQuarter) != 0);
  return {(Vector<Real>)(cosine ^ swapped ^ ((rounded + kQuarter) & kHalf)),
          (Vector<Real>)(sine ^ swapped ^ (rounded & kHalf))};
}

template <typename Real>
void MakePhasors(const ZProduct* products, int count, const Turns<Real>* phases, int bits,
                 Real scale, Real* phasors) {
  const size_t size = size_t{1} << bits;
  // The turns lie in the second half, where each is read before a phasor overwrites it.
  auto* turns = reinterpret_cast<Vector<Turns<Real>>*>(Vectors(phasors) + size);
  for (size_t j = 0; j < size; ++j) turns[j] = Vector<Turns<Real>>{};
  for (const ZProduct* product = products; product != products + count; ++product) {
    turns[product->vectors] +=
        Vectors(phases)[product->slot] * LaneSigns<Turns<Real>>(product->lanes);
  }
  if (bits) TransformFrom<Turns<Real>>(products, products + count, bits, turns);
  for (size_t j = 0; j < size; ++j) {
    const Complex<Real> value = Phasor<Real>(turns[j]);
    SetPair<Real>(phasors, j, {value.re * scale, value.im * scale});
  }
}

template <typename Real, bool kBackward>
QDP_INLINE void MultiplyPair(Block<Real> block, size_t j, Complex<Real> phasor, Real* moments) {
  const Complex<Real> state = PairAt(block.state, j);
  if constexpr (kBackward) {
    const Complex<Real> cotangent = PairAt(block.cotangent, j);
    if (moments) Vectors(moments)[j] = cotangent.im * state.re - cotangent.re * state.im;
    SetPair(block.cotangent, j, Times(cotangent, phasor));
  }
  SetPair(block.state, j, Times(state, phasor));
}

template <typename Real, int kCount, bool kBackward>
void MultiplyBy(const PhasorTable<Real>* given, Block<Real> block, Real* moments) {
  PhasorTable<Real> tables[kCount];
  for (int k = 0; k < kCount; ++k) tables[k] = given[k];
  for (size_t j = 0; j < size_t{1} << block.bits; ++j) {
    Complex<Real> phasor = PairAt(tables[0].phasors, tables[0].index[j] ^ tables[0].flip);
    QDP_UNROLL for (int k = 1; k < kCount; ++k) {
      phasor = Times(phasor, PairAt(tables[k].phasors, tables[k].index[j] ^ tables[k].flip));
    }
    MultiplyPair<Real, kBackward>(block, j, phasor, moments);
  }
}

template <typename Real>
void MultiplyRows(const Real* phasors, Block<Real> block, Real* moments) {
  WithFlag(block.cotangent, [=](auto is_backward) {
    for (size_t j = 0; j < size_t{1} << block.bits; ++j) {
      const Real* re = phasors + j + (j & -size_t{kLanes<Real>});
      // Subtracting zero changes no number, and copies it to every lane.
      const Complex<Real> phasor = {re[0] - Vector<Real>{}, re[kLanes<Real>] - Vector<Real>{}};
      MultiplyPair<Real, is_backward>(block, j, phasor, moments);
    }
  });
}

template <typename Real>
void Multiply(const PhasorTable<Real>* tables, int count, Block<Real> block, Real* moments) {
  WithCount<kMostPassTables>(count, [&](auto tables_count) {
    WithFlag(block.cotangent, [&](auto is_backward) {
      MultiplyBy<Real, decltype(tables_count)::value, is_backward>(tables, block, moments);
    });
  });
}

}  // namespace
}  // namespace qdp::circuits
