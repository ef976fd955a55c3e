// Compiled once for each instruction set, with QDP_SYMBOL and QDP_NAME set for it.
#include "direct_gates.h"
#include "x_products.h"
#include "z_products.h"

namespace qdp::circuits {
namespace {

// A block's runs are too short for the processor to read ahead by itself.
constexpr size_t kPairsAhead = 1024 / kBytes;

template <typename Real>
void Load(const Real* row, Places places, Real imag_factor, Real* block) {
  const size_t size = size_t{1} << places.bits;
  for (size_t j = 0; j < size; ++j) {
    const size_t ahead = places.base ^ places.offsets[(j + kPairsAhead) & (size - 1)];
    __builtin_prefetch(Vectors(row) + 2 * ahead);
    if (kBytes == 64) __builtin_prefetch(Vectors(row) + 2 * ahead + 1);
    const auto [first, second] = PairAt(row, places.base ^ places.offsets[j]);
    SetPair<Real>(block, j,
                  {EveryOther<Real, 0>(first, second, EachLane<Real>{}),
                   EveryOther<Real, 1>(first, second, EachLane<Real>{}) * imag_factor});
  }
}

template <typename Real>
void Store(const Real* block, Places places, Real real_factor, Real imag_factor, Real* row) {
  for (size_t j = 0; j < size_t{1} << places.bits; ++j) {
    const Complex<Real> value = PairAt(block, j);
    const Vector<Real> re = value.re * real_factor, im = value.im * imag_factor;
    SetPair<Real>(row, places.base ^ places.offsets[j],
                  {Interleaved<Real, 0>(re, im, EachLane<Real>{}),
                   Interleaved<Real, 1>(re, im, EachLane<Real>{})});
  }
}

template <typename Real>
QDP_INLINE void Transpose(Vector<Real>* square) {
  constexpr int kCount = kLanes<Real>;
  QDP_UNROLL for (int round = 1; round < kCount; round *= 2) {
    Vector<Real> old[kCount];
    QDP_UNROLL for (int k = 0; k < kCount; ++k) old[k] = square[k];
    QDP_UNROLL for (int k = 0; k < kCount / 2; ++k) {
      square[2 * k] = Interleaved<Real, 0>(old[k], old[k + kCount / 2], EachLane<Real>{});
      square[2 * k + 1] = Interleaved<Real, 1>(old[k], old[k + kCount / 2], EachLane<Real>{});
    }
  }
}

template <typename Real>
void LoadRows(const Real* rows, int count, int64_t reals, Real imag_factor, Real* block) {
  constexpr int kCount = kLanes<Real>;
  if (count < kCount || reals < kCount) {
    __builtin_memset(block, 0, reals * kBytes);
    for (int row = 0; row < count; ++row) {
      for (int64_t k = 0; k < reals; ++k) {
        block[k * kCount + row] = rows[row * reals + k] * (k % 2 ? imag_factor : 1);
      }
    }
    return;
  }
  for (int64_t first = 0; first < reals; first += kCount) {
    Vector<Real> square[kCount];
    QDP_UNROLL for (int k = 0; k < kCount; ++k) square[k] = *Vectors(rows + k * reals + first);
    Transpose<Real>(square);
    QDP_UNROLL for (int k = 0; k < kCount; ++k) {
      Vectors(block)[first + k] = k % 2 ? square[k] * imag_factor : square[k];
    }
  }
}

template <typename Real>
void StoreRows(const Real* block, int count, int64_t reals, Real real_factor, Real imag_factor,
               Real* rows) {
  constexpr int kCount = kLanes<Real>;
  if (count < kCount || reals < kCount) {
    for (int row = 0; row < count; ++row) {
      for (int64_t k = 0; k < reals; ++k) {
        rows[row * reals + k] = block[k * kCount + row] * (k % 2 ? imag_factor : real_factor);
      }
    }
    return;
  }
  for (int64_t first = 0; first < reals; first += kCount) {
    Vector<Real> square[kCount];
    QDP_UNROLL for (int k = 0; k < kCount; ++k) {
      square[k] = Vectors(block)[first + k] * (k % 2 ? imag_factor : real_factor);
    }
    Transpose<Real>(square);
    QDP_UNROLL for (int k = 0; k < kCount; ++k) { *Vectors(rows + k * reals + first) = square[k]; }
  }
}

template <typename Real>
void Pair(const Real* row, Partners partners, Real* values) {
  const Exchange<Real> exchange(partners.lanes);
  for (size_t j = 0; j < size_t{1} << partners.bits; ++j) {
    const size_t place = partners.base + j;
    Vectors(values)[j] = Vectors(row)[place] * exchange(Vectors(row)[place ^ partners.vectors]);
  }
}

template <typename Real>
void Weigh(const Real* row, Partners partners, const Real* values, bool adds, Real* result) {
  const Exchange<Real> exchange(partners.lanes);
  for (size_t j = 0; j < size_t{1} << partners.bits; ++j) {
    const size_t place = partners.base + j;
    Vector<Real> share = Vectors(values)[j] * exchange(Vectors(row)[place ^ partners.vectors]);
    if (adds) share += Vectors(result)[place];
    Vectors(result)[place] = share;
  }
}

template <typename Real>
void Drain(Real* sums, int count, double* totals) {
  for (int k = 0; k < count; ++k) {
    totals[k] += SumOfLanes<Real>(Vectors(sums)[k]);
    Vectors(sums)[k] = Vector<Real>{};
  }
}

template <typename Real>
constexpr Kernels<Real> kKernels = {__builtin_ctz(kLanes<Real>),
                                    kForwardTerms,
                                    kBackwardTerms,
                                    Load<Real>,
                                    Store<Real>,
                                    LoadRows<Real>,
                                    StoreRows<Real>,
                                    MakePhasors<Real>,
                                    Rotate<Real>,
                                    RotateDirectly<Real>,
                                    Align<Real>,
                                    Transform<Real>,
                                    Multiply<Real>,
                                    MultiplyRows<Real>,
                                    Collect<Real>,
                                    Spread<Real>,
                                    Pair<Real>,
                                    Weigh<Real>,
                                    Drain<Real>};

}  // namespace

extern const InstructionSet QDP_SYMBOL = {QDP_NAME, kKernels<float>, kKernels<double>};

}  // namespace qdp::circuits
