#pragma once

#include <vector>

#include "plan.h"

namespace qdp::circuits {

// Where the gradients in the angles go. A column has an entry for each row, or one for their sum.
class Gradients {
 public:
  Gradients(const Array& own, const Array& shared, const Schedule& schedule);

  bool HasRows(const Rotation& rotation) const;
  // Each adds the gradient in a rotation's phase to those of its angles that are of that kind.
  void AddToRow(const Rotation& rotation, int64_t row, double gradient) const;
  void AddToSums(const Rotation& rotation, double gradient);
  void Finish() const;
  // Makes NaN those that a shared angle that is not finite spoils. Returns whether that is all.
  bool Spoil(const Array& shared_angles) const;

 private:
  bool IsForRow(const Term& term) const {
    if (!term.multiple) return false;
    return term.column < own_.width ? wants_own_ : wants_shared_ && shared_.rank > 1;
  }

  Array own_, shared_;
  bool wants_own_, wants_shared_;
  std::vector<double> sums_;
};

}  // namespace qdp::circuits
