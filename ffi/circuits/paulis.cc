// The calls for expectations of Pauli products.
//
// They see a state as twice as many reals r, with a lowest bit that tells the imaginary parts from
// the real ones. An expectation is then ±Σ r(k) r(k ^ x) (-1)^(k · z), for two masks x and z.
#include <algorithm>
#include <tuple>
#include <vector>

#include "tasks.h"

namespace qdp::circuits {
namespace {

// A block's values stay in the L1 cache.
constexpr int kBlockBytes = 14;
// With this few vectors to a state, a sum costs more to start and to finish than to take.
constexpr int kMostBitsForRowsInLanes = 3;

thread_local Scratch values_scratch, sums_scratch, rows_scratch;

// The products that share an x.
struct Flip {
  uint32_t vectors, lanes;
  int first, count;
};

template <typename Real>
class Readout {
 public:
  // JAX's cotangent of a complex number is the conjugate of the gradient in its two parts.
  Readout(const Kernels<Real>& kernels, const Array& paulis, const Array& states, int qubits,
          bool conjugates)
      : kernels_(kernels),
        states_(states),
        lanes_(1 << kernels.lane_bits),
        count_(paulis.rows),
        reals_(2 * states.width),
        rows_in_lanes_(reals_ < lanes_ ||
                       (reals_ <= lanes_ << kMostBitsForRowsInLanes && states.rows >= lanes_)),
        rows_per_group_(rows_in_lanes_ ? lanes_ : 1),
        lane_bits_(rows_in_lanes_ ? 0 : kernels.lane_bits),
        vector_bits_(qubits + 1 - lane_bits_),
        block_bits_(std::min(vector_bits_, kBlockBytes - __builtin_ctz(lanes_ * sizeof(Real)))),
        tasks_((states.rows + rows_per_group_ - 1) / rows_per_group_,
               int64_t{1} << (vector_bits_ - block_bits_), Work(count_)) {
    const uint32_t in_lanes = (1u << lane_bits_) - 1;
    struct Entry {
      uint32_t x;
      ZProduct product;
    };
    std::vector<Entry> entries;
    const auto* masks = static_cast<const uint32_t*>(paulis.data);
    for (int slot = 0; slot < count_; ++slot) {
      const uint32_t x_mask = masks[2 * slot], z_mask = masks[2 * slot + 1];
      Require((x_mask | z_mask) >> qubits == 0, "a Pauli product's mask is out of range");
      // Each Y is iXZ. An odd number of them pairs real parts with imaginary ones.
      const uint32_t ys = __builtin_popcount(x_mask & z_mask), is_odd = ys % 2;
      signs_.push_back(ys % 4 < 2 ? 1 : -1);
      const uint32_t z = (2 * z_mask + is_odd) ^ conjugates, base = z >> lane_bits_;
      const uint32_t vectors = base & ((1u << block_bits_) - 1);
      entries.push_back({2 * x_mask + is_odd, {vectors, z & in_lanes, base, slot}});
    }
    std::sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) {
      return std::tie(a.x, a.product.vectors, a.product.slot) <
             std::tie(b.x, b.product.vectors, b.product.slot);
    });
    for (int k = 0; k < count_; ++k) {
      const uint32_t x = entries[k].x;
      if (!k || x != entries[k - 1].x) {
        flips_.push_back({x >> lane_bits_, x & in_lanes, k, 0});
      }
      ++flips_.back().count;
      products_.push_back(entries[k].product);
    }
  }

  void Values(const Threads& threads, Real* results) const {
    std::vector<double> pieces(tasks_.pieces() > 1 ? tasks_.count() * count_ : 0);
    RunTasks(threads, tasks_.count(), Work(flips_.size()), [&](int64_t task) {
      Real* sums = sums_scratch.Get<Real>(int64_t{lanes_} * count_);
      std::fill_n(sums, int64_t{lanes_} * count_, 0);
      std::vector<double> totals(count_);
      const Range groups = tasks_.Rows(task), blocks = tasks_.Blocks(task);
      for (int64_t group = groups.first; group < groups.end; ++group) {
        const Range rows = RowsOf(group);
        const Real* state = StateOf(rows);
        if (rows_in_lanes_) {
          AddBlock(state, 0, sums);
          WriteLanes(sums, rows, results);
          continue;
        }
        std::fill(totals.begin(), totals.end(), 0);
        for (int64_t block = blocks.first; block < blocks.end; ++block) {
          AddBlock(state, block << block_bits_, sums);
          kernels_.drain(sums, count_, totals.data());
        }
        if (pieces.empty()) {
          Write(totals.data(), results + rows.first * count_);
        } else {
          std::copy(totals.begin(), totals.end(), pieces.begin() + task * count_);
        }
      }
    });
    if (pieces.empty()) return;
    for (int64_t row = 0; row < states_.rows; ++row) {
      double* totals = pieces.data() + row * tasks_.pieces() * count_;
      for (int64_t piece = 1; piece < tasks_.pieces(); ++piece) {
        for (int k = 0; k < count_; ++k) totals[k] += totals[piece * count_ + k];
      }
      Write(totals, results + row * count_);
    }
  }

  void Cotangents(const Threads& threads, const Real* cotangents, Real* results) const {
    RunTasks(threads, tasks_.count(), Work(flips_.size()), [&](int64_t task) {
      Real* values = values_scratch.Get<Real>(lanes_ << block_bits_);
      Real* weights = sums_scratch.Get<Real>(int64_t{lanes_} * count_);
      const Range groups = tasks_.Rows(task), blocks = tasks_.Blocks(task);
      for (int64_t group = groups.first; group < groups.end; ++group) {
        const Range rows = RowsOf(group);
        const Real* state = StateOf(rows);
        Real* result = results + rows.first * reals_;
        Real* sum = rows_in_lanes_ ? RowsScratch() + lanes_ * reals_ : result;
        FillWeights(cotangents, rows, weights);
        for (int64_t block = blocks.first; block < blocks.end; ++block) {
          const uint32_t base = block << block_bits_;
          for (const Flip& flip : flips_) {
            kernels_.spread(&products_[flip.first], flip.count, base, block_bits_, weights, values);
            kernels_.weigh(state, {base, block_bits_, flip.vectors, flip.lanes}, values,
                           flip.first > 0, sum);
          }
        }
        if (rows_in_lanes_) kernels_.store_rows(sum, rows.end - rows.first, reals_, 1, 1, result);
      }
    });
  }

 private:
  double Work(double flips) const { return 16 * flips * states_.rows * reals_ / lanes_; }

  Range RowsOf(int64_t group) const {
    return {group * rows_per_group_, std::min((group + 1) * rows_per_group_, states_.rows)};
  }

  // Room for a group's states and their cotangents, with rows in lanes.
  Real* RowsScratch() const { return rows_scratch.Get<Real>(2 * lanes_ * reals_); }

  const Real* StateOf(Range rows) const {
    const Real* state = static_cast<const Real*>(states_.data) + rows.first * reals_;
    if (!rows_in_lanes_) return state;
    kernels_.load_rows(state, rows.end - rows.first, reals_, 1, RowsScratch());
    return RowsScratch();
  }

  void AddBlock(const Real* state, uint32_t base, Real* sums) const {
    Real* values = values_scratch.Get<Real>(lanes_ << block_bits_);
    for (const Flip& flip : flips_) {
      kernels_.pair(state, {base, block_bits_, flip.vectors, flip.lanes}, values);
      kernels_.collect(&products_[flip.first], flip.count, base, block_bits_, 1, values, sums);
    }
  }

  void FillWeights(const Real* cotangents, Range rows, Real* weights) const {
    for (int64_t k = 0; k < count_; ++k) {
      Real* lanes = weights + k * lanes_;
      std::fill_n(lanes, lanes_, 2 * signs_[k] * cotangents[rows.first * count_ + k]);
      for (int64_t row = rows.first + 1; row < rows.end; ++row) {
        lanes[row - rows.first] = 2 * signs_[k] * cotangents[row * count_ + k];
      }
    }
  }

  // It zeroes the sums.
  void WriteLanes(Real* sums, Range rows, Real* results) const {
    for (int64_t row = rows.first; row < rows.end; ++row) {
      for (int64_t k = 0; k < count_; ++k) {
        results[row * count_ + k] = signs_[k] * sums[k * lanes_ + row - rows.first];
      }
    }
    std::fill_n(sums, int64_t{lanes_} * count_, 0);
  }

  void Write(const double* totals, Real* results) const {
    for (int k = 0; k < count_; ++k) results[k] = signs_[k] * totals[k];
  }

  const Kernels<Real>& kernels_;
  const Array& states_;
  const int lanes_, count_;
  const int64_t reals_;
  const bool rows_in_lanes_;
  const int rows_per_group_, lane_bits_, vector_bits_, block_bits_;
  const Tasks tasks_;
  std::vector<Flip> flips_;
  std::vector<ZProduct> products_;
  std::vector<Real> signs_;
};

// Checks the products, the states, and an array with a real for each state and product.
int CheckedQubits(const Array& paulis, const Array& states, const Array& values) {
  const int qubits = QubitsOf(states);
  Require(paulis.type == Type::kInt32 && paulis.rank == 2 && paulis.width == 2 && paulis.rows > 0 &&
              paulis.rows <= 1 << 30,
          "Pauli products are an int32 matrix of two columns, with at least one row");
  const Type real = states.type == Type::kComplex64 ? Type::kFloat32 : Type::kFloat64;
  Require(values.type == real && values.rows == states.rows && values.width == paulis.rows,
          "there must be a real for each state and Pauli product");
  return qubits;
}

template <typename Real>
Real* RealsOf(const Kernels<Real>&, const Array& array) {
  return static_cast<Real*>(array.data);
}

}  // namespace

void Expectations(const Call& call) {
  Require(call.operands.size() == 2 && call.results.size() == 1, "the wrong number of arrays");
  const Array &paulis = call.operands[0], &states = call.operands[1];
  const int qubits = CheckedQubits(paulis, states, call.results[0]);
  WithKernels(call, states, [&](const auto& kernels) {
    Readout(kernels, paulis, states, qubits, false)
        .Values(call.threads, RealsOf(kernels, call.results[0]));
  });
}

void PullBackExpectations(const Call& call) {
  Require(call.operands.size() == 3 && call.results.size() == 1, "the wrong number of arrays");
  const Array &paulis = call.operands[0], &states = call.operands[1];
  const int qubits = CheckedQubits(paulis, states, call.operands[2]);
  Require(AreAlike(call.results[0], states), "all states must be alike");
  WithKernels(call, states, [&](const auto& kernels) {
    Readout(kernels, paulis, states, qubits, true)
        .Cotangents(call.threads, RealsOf(kernels, call.operands[2]),
                    RealsOf(kernels, call.results[0]));
  });
}

}  // namespace qdp::circuits
