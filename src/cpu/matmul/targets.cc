#include "cpu/matmul/kernels.h"

namespace lowcast::cpu::matmul {

const MatmulKernels& kernels_beside(const Kernels& rows) {
  static const MatmulKernels* const avx512_vnni = avx512_vnni_kernels();
  static const MatmulKernels* const avx2 = avx2_kernels();
  static const MatmulKernels* const neon_dot = neon_dot_kernels();
  if (rows.lanes >= 16 && avx512_vnni != nullptr) return *avx512_vnni;
  if (rows.lanes >= 8 && avx2 != nullptr) return *avx2;
  if (rows.name == "NEON" && neon_dot != nullptr) return *neon_dot;
  return portable_kernels();
}

const AmxKernels* amx_beside(const Kernels& rows) {
  return rows.name == "AVX3_DL" ? amx_kernels() : nullptr;
}

}  // namespace lowcast::cpu::matmul
