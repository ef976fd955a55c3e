// Carries out one visit of a plan on a batch of states.
#pragma once

#include "gradients.h"
#include "plan.h"
#include "tasks.h"

namespace qdp::circuits {

// Rows of interleaved complex numbers. A null `from` is the start, and a null `to` is not stored.
template <typename Real>
struct Transfer {
  const Real* from;
  Real* to;
};

template <typename Real>
struct Batch {
  const Kernels<Real>& kernels;
  const Angles& angles;
  Shape shape;
  int64_t rows;
  bool starts_uniform;
  // Null in a forward pass.
  Gradients* gradients;
};

template <typename Real>
void RunVisit(const Batch<Real>& batch, const Visit& visit, Transfer<Real> states,
              Transfer<Real> cotangents, const Threads& threads);

}  // namespace qdp::circuits
