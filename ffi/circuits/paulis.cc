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

thread_local Scratch values_scratch, sums_scratch, padded_scratch;

// The products that share an x.
struct Group {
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
        vector_bits_(std::max(qubits + 1 - kernels.lane_bits, 0)),
        block_bits_(std::min(vector_bits_, kBlockBytes - __builtin_ctz(lanes_ * sizeof(Real)))),
        tasks_(states.rows, int64_t{1} << (vector_bits_ - block_bits_)) {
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
      const uint32_t z = (2 * z_mask + is_odd) ^ conjugates, base = z >> kernels.lane_bits;
      const uint32_t vectors = base & ((1u << block_bits_) - 1);
      entries.push_back({2 * x_mask + is_odd, {vectors, z & (lanes_ - 1), base, slot}});
    }
    std::sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) {
      return std::tie(a.x, a.product.vectors, a.product.slot) <
             std::tie(b.x, b.product.vectors, b.product.slot);
    });
    for (int k = 0; k < count_; ++k) {
      const uint32_t x = entries[k].x;
      if (!k || x != entries[k - 1].x) {
        groups_.push_back({x >> kernels.lane_bits, x & (lanes_ - 1), k, 0});
      }
      ++groups_.back().count;
      products_.push_back(entries[k].product);
    }
  }

  void Values(const Threads& threads, Real* results) const {
    std::vector<double> pieces(tasks_.pieces() > 1 ? tasks_.count() * count_ : 0);
    RunTasks(threads, tasks_.count(), Work(), [&](int64_t task) {
      Real* values = values_scratch.Get<Real>(lanes_ << block_bits_);
      Real* sums = sums_scratch.Get<Real>(int64_t{lanes_} * count_);
      std::fill_n(sums, int64_t{lanes_} * count_, 0);
      std::vector<double> totals(count_);
      const Range rows = tasks_.Rows(task), blocks = tasks_.Blocks(task);
      for (int64_t row = rows.first; row < rows.end; ++row) {
        const Real* state = RowAt(row);
        std::fill(totals.begin(), totals.end(), 0);
        for (int64_t block = blocks.first; block < blocks.end; ++block) {
          const uint32_t base = block << block_bits_;
          for (const Group& group : groups_) {
            kernels_.pair(state, {base, block_bits_, group.vectors, group.lanes}, values);
            kernels_.collect(&products_[group.first], group.count, base, block_bits_, 1, values,
                             sums);
          }
          kernels_.drain(sums, count_, totals.data());
        }
        if (pieces.empty()) {
          Write(totals.data(), results + row * count_);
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
    const int64_t reals = 2 * states_.width;
    RunTasks(threads, tasks_.count(), Work(), [&](int64_t task) {
      Real* values = values_scratch.Get<Real>(lanes_ << block_bits_);
      Real* weights = sums_scratch.Get<Real>(count_);
      const Range rows = tasks_.Rows(task), blocks = tasks_.Blocks(task);
      for (int64_t row = rows.first; row < rows.end; ++row) {
        const Real* state = RowAt(row);
        Real* result = results + row * reals;
        if (reals < lanes_) result = padded_scratch.Get<Real>(2 * lanes_) + lanes_;
        for (int k = 0; k < count_; ++k) weights[k] = 2 * signs_[k] * cotangents[row * count_ + k];
        for (int64_t block = blocks.first; block < blocks.end; ++block) {
          const uint32_t base = block << block_bits_;
          for (const Group& group : groups_) {
            kernels_.spread(&products_[group.first], group.count, base, block_bits_, weights,
                            values);
            kernels_.weigh(state, {base, block_bits_, group.vectors, group.lanes}, values,
                           group.first > 0, result);
          }
        }
        if (reals < lanes_) std::copy_n(result, reals, results + row * reals);
      }
    });
  }

 private:
  double Work() const { return 6.0 * groups_.size() * states_.rows * (8 + (1 << vector_bits_)); }

  // A state that is smaller than a vector is padded with zeros.
  const Real* RowAt(int64_t row) const {
    const int64_t reals = 2 * states_.width;
    const Real* state = static_cast<const Real*>(states_.data) + row * reals;
    if (reals >= lanes_) return state;
    Real* padded = padded_scratch.Get<Real>(2 * lanes_);
    std::fill(std::copy_n(state, reals, padded), padded + lanes_, 0);
    return padded;
  }

  void Write(const double* totals, Real* results) const {
    for (int k = 0; k < count_; ++k) results[k] = signs_[k] * totals[k];
  }

  const Kernels<Real>& kernels_;
  const Array& states_;
  const int lanes_, count_, vector_bits_, block_bits_;
  const Tasks tasks_;
  std::vector<Group> groups_;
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
