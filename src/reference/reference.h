// The scalar definition of every operator: one element at a time, on one thread. The other back
// ends are tested against it.
#pragma once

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

namespace lowcast::reference {

void run(const EncodeTask& task);
void run(const DecodeTask& task);
SquaredError run(const SquaredErrorTask& task);
void run(const DynamicQuantTask& task);
void run(const QuantMaxTask& task);
IfmrResult run(const IfmrTask& task);
void run(const PoolTask& task);
void run(const PoolBackwardTask& task);
void run(const BlockQuantTask& task);
void run(const MxQuantTask& task);
void run(const RangeQuantTask& task);
float run(const Nvfp4Task& task);
void run(const ScaleCastTask& task);
void run(const GroupedScaleCastTask& task);
void run(const EpilogueTask& task);
void run(const SweepTask& task);
void run(const LinearTask& task);
void run(const HalfLinearTask& task);
void run(const IntMmTask& task);
void run(const RmsNormTask& task);
void run(const SwigluTask& task);

}  // namespace lowcast::reference
