// The threaded SIMD back end.
#pragma once

#include "cpu/runtime.h"
#include "lowcast/quantize.h"
#include "task/block_quant.h"
#include "task/codec.h"
#include "task/dynamic_quant.h"
#include "task/epilogue.h"
#include "task/fused.h"
#include "task/ifmr.h"
#include "task/linear.h"
#include "task/nvfp4_quant.h"
#include "task/pool.h"
#include "task/quant_max.h"
#include "task/range_quant.h"
#include "task/scale_cast.h"
#include "task/sweep.h"

namespace lowcast::cpu {

void run(const Runtime& runtime, const EncodeTask& task);
void run(const Runtime& runtime, const DecodeTask& task);
SquaredError run(const Runtime& runtime, const SquaredErrorTask& task);
void run(const Runtime& runtime, const DynamicQuantTask& task);
void run(const Runtime& runtime, const QuantMaxTask& task);
IfmrResult run(const Runtime& runtime, const IfmrTask& task);
void run(const Runtime& runtime, const PoolTask& task);
void run(const Runtime& runtime, const PoolBackwardTask& task);
void run(const Runtime& runtime, const BlockQuantTask& task);
void run(const Runtime& runtime, const MxQuantTask& task);
void run(const Runtime& runtime, const RangeQuantTask& task);
/// Returns the global scale.
float run(const Runtime& runtime, const Nvfp4Task& task);
void run(const Runtime& runtime, const ScaleCastTask& task);
void run(const Runtime& runtime, const GroupedScaleCastTask& task);
void run(const Runtime& runtime, const EpilogueTask& task);
void run(const Runtime& runtime, const SweepTask& task);
void run(const Runtime& runtime, const LinearTask& task);
void run(const Runtime& runtime, const HalfLinearTask& task);
void run(const Runtime& runtime, const IntMmTask& task);
void run(const Runtime& runtime, const RmsNormTask& task);
void run(const Runtime& runtime, const SwigluTask& task);

}  // namespace lowcast::cpu
