#pragma once

namespace lowcast::cpu::matmul {

/// Whether the processor has AMX for int8, and Linux lets this process use it. The first call asks.
bool may_use_amx();

}  // namespace lowcast::cpu::matmul
