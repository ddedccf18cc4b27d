// Any operator on any shape, strides, data and options, all read from a string of bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "harness/operation.h"

namespace lowcast::test {

struct RandomCall {
  Operation operation;
  Placement placement;
};

/// Absent if the options already make no sense to the operator's `_spec` function. A call
/// `for_a_gpu` is one that has a CUDA kernel.
std::optional<RandomCall> random_call(std::span<const uint8_t> bytes, bool for_a_gpu = false);

/// Whether every instruction set gives that call the reference's results, or its refusal.
std::optional<Verdict> check_call(std::span<const uint8_t> bytes);

}  // namespace lowcast::test
