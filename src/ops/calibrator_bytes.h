// A calibrator as bytes, as docs/reference/file-format.md defines them.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "cpu/tally.h"
#include "lowcast/calibrator.h"

namespace lowcast {

struct CalibratorContents {
  CalibratorOptions options;
  cpu::Tally tally;
};

std::vector<std::byte> to_bytes(const CalibratorContents& contents);

/// The counts are checked, and the options are the caller's to check.
CalibratorContents calibrator_from(std::span<const std::byte> bytes);

}  // namespace lowcast
