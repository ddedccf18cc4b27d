// Declares one instruction set's kernels. Like every -inl.h, it is read once for each set.
#if defined(LOWCAST_ENTRY_POINTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOWCAST_ENTRY_POINTS_INL_H
#undef LOWCAST_ENTRY_POINTS_INL_H
#else
#define LOWCAST_ENTRY_POINTS_INL_H
#endif

#include <hwy/highway.h>

#include "cpu/simd/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {

kernel::Encode encode;
kernel::EncodeAndMeasure encode_and_measure;
kernel::EncodeRuns encode_runs;
kernel::CastDoubles cast_doubles;
kernel::Decode decode;
kernel::Convert convert;
kernel::Transpose transpose;
kernel::FindRange range;
kernel::WidenRanges widen_ranges;
kernel::WidenBlockRanges widen_block_ranges;
kernel::PowerScales power_scales;
kernel::Nvfp4Scales nvfp4_scales;
kernel::AddBlockErrors add_block_errors;
kernel::Epilogue epilogue;
kernel::AddSquaredError add_squared_error;
kernel::QuantizationLoss quantization_loss;
kernel::Sweep sweep;
kernel::SumPatches sum_patches;
kernel::SumRuns sum_runs;
kernel::MeanWindows mean_windows;
kernel::SumSquares sum_squares;
kernel::Normalize normalize;
kernel::ApplyGate gate;

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
