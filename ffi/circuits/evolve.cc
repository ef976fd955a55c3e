// The calls that run a schedule, forward and backward.
#include <algorithm>
#include <cmath>

#include "visitor.h"

namespace qdp::circuits {
namespace {

// Sizes as powers of two of bytes. A block, its cotangent and the tables share the L2 cache.
constexpr int kWholeStateBytes = 18, kBlockBytes = 17;
constexpr int kLeastBlockBytes = 15, kRunBytes = 9, kTableBytes = 14;
// Blocks get smaller until there are this many, for the threads to share.
constexpr int64_t kEnoughBlocks = 16;
// Rows lie in the lanes while their block is this small. That saves shuffles and short passes.
constexpr int kRowsInLanesBytes = 15;
// The rounding of this many terms can change a complex64 norm by 1e-6 or so.
constexpr size_t kMostUncorrectedTerms = 1024;
constexpr int kPieceBits = 12;

int FloorLog2(int64_t value) { return 63 - __builtin_clzll(value); }

template <typename Real>
Shape ShapeFor(const Kernels<Real>& kernels, int qubits, int64_t rows, bool is_backward) {
  const int lanes = 1 << kernels.lane_bits, pair_bits = FloorLog2(2 * lanes * sizeof(Real));
  Shape shape = {};
  shape.width_bits = kernels.lane_bits;
  shape.pair_bytes = int64_t{1} << pair_bits;
  shape.pass_terms = is_backward ? kernels.backward_terms : kernels.forward_terms;
  shape.rows_in_lanes =
      qubits < kernels.lane_bits || (qubits + pair_bits <= kRowsInLanesBytes && rows >= lanes);
  shape.groups = shape.rows_in_lanes ? (rows + lanes - 1) / lanes : rows;
  shape.lane_bits = shape.rows_in_lanes ? 0 : kernels.lane_bits;
  shape.vector_bits = qubits - shape.lane_bits;

  const bool fits = shape.vector_bits + pair_bits <= kWholeStateBytes;
  shape.block_bits = fits ? shape.vector_bits : kBlockBytes - pair_bits;
  while (!shape.rows_in_lanes && shape.block_bits > kLeastBlockBytes - pair_bits &&
         shape.groups << (shape.vector_bits - shape.block_bits) < kEnoughBlocks) {
    --shape.block_bits;
  }
  const bool is_one_block = shape.block_bits == shape.vector_bits;
  shape.run_bits = is_one_block ? shape.block_bits : kRunBytes - pair_bits;

  // Making a phasor costs as much as using several, so a table is well below its number of uses.
  const auto table_bits = [&](int64_t uses) {
    return std::clamp(FloorLog2(uses) - 3, 4, kTableBytes - pair_bits);
  };
  const Tasks tasks(shape.groups, int64_t{1} << (shape.vector_bits - shape.block_bits));
  shape.shared_table_bits = table_bits(shape.groups << shape.vector_bits);
  shape.own_table_bits = table_bits((int64_t{1} << shape.vector_bits) / tasks.pieces());
  return shape;
}

// Calls `function(row, amplitudes)` on pieces of all rows.
template <typename Function>
void ForEachPiece(const Call& call, const Array& states, Function function) {
  const int64_t size = std::min<int64_t>(states.width, 1 << kPieceBits);
  const Tasks tasks(states.rows, states.width / size);
  RunTasks(call.threads, tasks.count(), 1.0 * states.rows * states.width, [&](int64_t task) {
    const Range rows = tasks.Rows(task), pieces = tasks.Blocks(task);
    for (int64_t row = rows.first; row < rows.end; ++row) {
      for (int64_t piece = pieces.first; piece < pieces.end; ++piece) {
        function(row, Range{piece * size, (piece + 1) * size});
      }
    }
  });
}

// Entry b of each result is the one at the XOR of `images[k]` over the set bits k of b.
template <typename Real>
void Permute(const Call& call, const std::vector<uint32_t>& images, const Array& from,
             const Array& to) {
  const int qubits = images.size(), low_bits = std::min(qubits, kPieceBits);
  std::vector<uint32_t> low(size_t{1} << low_bits), high(size_t{1} << (qubits - low_bits));
  FillLinear(images.data(), low_bits, low.data());
  FillLinear(images.data() + low_bits, qubits - low_bits, high.data());
  ForEachPiece(call, from, [&](int64_t row, Range piece) {
    const Real* source = static_cast<const Real*>(from.data) + 2 * row * from.width;
    Real* result = static_cast<Real*>(to.data) + 2 * (row * from.width + piece.first);
    const uint32_t base = high[piece.first >> low_bits];
    for (size_t k = 0; k < low.size(); ++k) {
      std::copy_n(source + 2 * size_t{base ^ low[k]}, 2, result + 2 * k);
    }
  });
}

bool IsIdentity(const std::vector<uint32_t>& images) {
  for (size_t bit = 0; bit < images.size(); ++bit) {
    if (images[bit] != 1u << bit) return false;
  }
  return true;
}

template <typename Real>
std::vector<double> SquaredNorms(const Call& call, const Array& states) {
  const int64_t pieces = std::max<int64_t>(states.width >> kPieceBits, 1);
  std::vector<double> parts(states.rows * pieces), norms(states.rows);
  ForEachPiece(call, states, [&](int64_t row, Range piece) {
    const Real* values = static_cast<const Real*>(states.data) + 2 * row * states.width;
    double sums[4] = {};
    for (int64_t k = 2 * piece.first; k < 2 * piece.end; k += 4) {
      for (int lane = 0; lane < 4; ++lane)
        sums[lane] += double{values[k + lane]} * values[k + lane];
    }
    parts[row * pieces + (piece.first >> kPieceBits)] = sums[0] + sums[1] + sums[2] + sums[3];
  });
  for (size_t part = 0; part < parts.size(); ++part) norms[part / pieces] += parts[part];
  return norms;
}

template <typename Real>
void RestoreNorms(const Call& call, const Array* initial, const Array& states) {
  const std::vector<double> now = SquaredNorms<Real>(call, states);
  const std::vector<double> before =
      initial ? SquaredNorms<Real>(call, *initial) : std::vector<double>(states.rows, 1);
  ForEachPiece(call, states, [&](int64_t row, Range piece) {
    if (!(now[row] > 0)) return;
    const Real factor = std::sqrt(before[row] / now[row]);
    Real* values = static_cast<Real*>(states.data) + 2 * row * states.width;
    for (int64_t k = 2 * piece.first; k < 2 * piece.end; ++k) values[k] *= factor;
  });
}

template <typename Real>
void FillInvalid(const Angles& angles, Real fill, const Array& states) {
  for (int64_t row = 0; row < states.rows; ++row) {
    if (angles.IsValid(row)) continue;
    std::fill_n(static_cast<Real*>(states.data) + 2 * row * states.width, 2 * states.width, fill);
  }
}

template <typename Real>
void Forward(const Call& call, const Kernels<Real>& kernels, int qubits) {
  const Array& states = call.results[0];
  const Array* initial = call.operands.size() == 4 ? &call.operands[3] : nullptr;
  const Angles angles(call.operands[1], call.operands[2], states.rows, sizeof(Real) == 8);
  const Schedule schedule(call.operands[0], qubits, angles);
  if (!states.rows) return;

  Transfer<Real> transfer = {nullptr, static_cast<Real*>(states.data)};
  if (initial && IsIdentity(schedule.images)) {
    transfer.from = static_cast<const Real*>(initial->data);
  } else if (initial) {
    Permute<Real>(call, schedule.images, *initial, states);
    transfer.from = transfer.to;
  }
  const Shape shape = ShapeFor(kernels, qubits, states.rows, false);
  const Batch<Real> batch = {kernels, angles, shape, states.rows, schedule.starts_uniform, nullptr};
  Planner planner(schedule, angles, shape, false);
  while (const Visit* visit = planner.Next()) {
    RunVisit<Real>(batch, *visit, transfer, {}, call.threads);
    transfer.from = transfer.to;
  }
  const Real fill = schedule.fills_with_nan ? NAN : 0;
  FillInvalid(angles, fill, states);
  const size_t gates = schedule.terms.size() + schedule.direct_gates.size();
  if (sizeof(Real) == 4 && gates > kMostUncorrectedTerms) {
    RestoreNorms<Real>(call, initial, states);
  }
}

template <typename Real>
void Backward(const Call& call, const Kernels<Real>& kernels, int qubits) {
  const Array &given = call.operands[3], &first_work = call.results[0];
  Angles angles(call.operands[1], call.operands[2], given.rows, sizeof(Real) == 8);
  const Schedule schedule(call.operands[0], qubits, angles);
  Gradients gradients(call.results[2], call.results[3], schedule);
  if (!given.rows) return;

  Transfer<Real> states = {static_cast<const Real*>(given.data),
                           static_cast<Real*>(first_work.data)};
  Transfer<Real> cotangents = {static_cast<const Real*>(call.operands[4].data),
                               static_cast<Real*>(call.results[1].data)};
  // An encoder makes all of an invalid row NaN.
  for (int64_t row = 0; row < given.rows; ++row) {
    if (!std::isfinite(states.from[2 * row * given.width])) angles.MarkInvalid(row);
  }
  const Shape shape = ShapeFor(kernels, qubits, given.rows, true);
  const Batch<Real> batch = {kernels, angles, shape, given.rows, false, &gradients};
  Planner planner(schedule, angles, shape, true);
  while (const Visit* visit = planner.Next()) {
    if (visit->is_last) states.to = nullptr;
    if (visit->is_last && !schedule.wants_initial) cotangents.to = nullptr;
    RunVisit(batch, *visit, states, cotangents, call.threads);
    states.from = states.to;
    cotangents.from = cotangents.to;
  }
  gradients.Finish();
  const bool is_spoiled = schedule.fills_with_nan && gradients.Spoil(call.operands[2]);
  if (schedule.wants_initial) {
    Permute<Real>(call, schedule.images, call.results[1], first_work);
    FillInvalid<Real>(angles, is_spoiled ? NAN : 0, first_work);
  }
}

bool HasShapeOf(const Array& a, const Array& b) {
  return a.rank == b.rank && a.rows == b.rows && a.width == b.width;
}

}  // namespace

void States(const Call& call) {
  const size_t count = call.operands.size();
  Require((count == 3 || count == 4) && call.results.size() == 1, "the wrong number of arrays");
  const Array& states = call.results[0];
  const int qubits = QubitsOf(states);
  Require(count == 3 || AreAlike(call.operands[3], states), "all states must be alike");
  WithKernels(call, states, [&](const auto& kernels) { Forward(call, kernels, qubits); });
}

void PullBack(const Call& call) {
  Require(call.operands.size() == 5 && call.results.size() == 4, "the wrong number of arrays");
  const Array& states = call.operands[3];
  const int qubits = QubitsOf(states);
  for (const Array& other : {call.operands[4], call.results[0], call.results[1]}) {
    Require(AreAlike(other, states), "all states must be alike");
  }
  Require(HasShapeOf(call.results[2], call.operands[1]) &&
              HasShapeOf(call.results[3], call.operands[2]),
          "the angles' cotangents must have the angles' shapes");
  WithKernels(call, states, [&](const auto& kernels) { Backward(call, kernels, qubits); });
}

}  // namespace qdp::circuits
