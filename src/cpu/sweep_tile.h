// The rows of a panel that are swept side by side, one in each lane.
#pragma once

#include <array>
#include <cstdint>

#include "lowcast/gptq.h"

namespace lowcast::cpu {

struct SweepTile {
  /// Several vectors, since each sum waits for its own last addition.
  static constexpr int64_t kRows = 32;
  using Column = std::array<float, kRows>;
  using Panel = std::array<Column, kMaxPanelColumns>;

  Panel weight;
  Panel carried;
  Panel scale;       ///< A search reads only the first.
  Panel zero_point;  ///< The same, and only if the task has any.
  Panel errors;
  Panel codes;
  Column loss;
};

}  // namespace lowcast::cpu
