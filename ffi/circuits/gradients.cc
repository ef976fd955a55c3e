#include "gradients.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace qdp::circuits {
namespace {

void Add(const Array& array, int64_t index, double value) {
  if (array.type == Type::kFloat32) {
    static_cast<float*>(array.data)[index] += value;
  } else {
    static_cast<double*>(array.data)[index] += value;
  }
}

bool IsFinite(const Array& array, int64_t index) {
  if (array.type == Type::kFloat32) return std::isfinite(static_cast<float*>(array.data)[index]);
  return array.type != Type::kFloat64 || std::isfinite(static_cast<double*>(array.data)[index]);
}

}  // namespace

Gradients::Gradients(const Array& own, const Array& shared, const Schedule& schedule)
    : own_(own),
      shared_(shared),
      wants_own_(schedule.wants_own),
      wants_shared_(schedule.wants_shared),
      sums_(wants_shared_ && shared.rank == 1 ? shared.width : 0) {
  for (const Array& array : {own, shared}) {
    Require(array.type == Type::kFloat32 || array.type == Type::kFloat64,
            "the angles' cotangents must be float32 or float64");
    const int64_t bytes = array.rows * array.width * (array.type == Type::kFloat32 ? 4 : 8);
    if (bytes) std::memset(array.data, 0, bytes);
  }
}

bool Gradients::HasRows(const Rotation& rotation) const {
  return std::any_of(rotation.first, rotation.end,
                     [&](const Term& term) { return IsForRow(term); });
}

void Gradients::AddToRow(const Rotation& rotation, int64_t row, double gradient) const {
  for (const Term* term = rotation.first; term != rotation.end; ++term) {
    if (!IsForRow(*term)) continue;
    const double value = gradient * term->multiple / 4;
    if (term->column < own_.width) {
      Add(own_, row * own_.width + term->column, value);
    } else {
      Add(shared_, row * shared_.width + term->column - own_.width, value);
    }
  }
}

void Gradients::AddToSums(const Rotation& rotation, double gradient) {
  if (sums_.empty()) return;
  for (const Term* term = rotation.first; term != rotation.end; ++term) {
    if (term->multiple && term->column >= own_.width) {
      sums_[term->column - own_.width] += gradient * term->multiple / 4;
    }
  }
}

void Gradients::Finish() const {
  for (size_t column = 0; column < sums_.size(); ++column) Add(shared_, column, sums_[column]);
}

bool Gradients::Spoil(const Array& shared_angles) const {
  bool has_any = false;
  for (int64_t k = 0; k < shared_.rows * shared_.width; ++k) {
    if (IsFinite(shared_angles, k)) continue;
    Add(shared_, k, NAN);
    has_any = true;
  }
  if (!has_any || shared_.rank > 1) return false;
  for (const Array& array : {own_, shared_}) {
    for (int64_t k = 0; k < array.rows * array.width; ++k) Add(array, k, NAN);
  }
  return true;
}

}  // namespace qdp::circuits
