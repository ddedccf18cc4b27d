// Chooses the instruction sets to compile for. Include it before any Highway header.
#pragma once

// Version 1.0 leaves this one out unless asked. Its byte permutes make packing codes cheap.
#define HWY_WANT_AVX3_DL 1

// Everything but SSE2 to AVX3_DL and NEON, which have these bits in every version of Highway, and
// the scalar fallbacks. Later x86 sets add nothing that we use, and kernels keep vectors in
// structs, which the sizeless vectors of SVE and RVV cannot be.
#define LOWCAST_SIMD_TARGETS 0x30005B80LL
#define HWY_DISABLED_TARGETS (~(LOWCAST_SIMD_TARGETS | (3LL << 61)))

/// Whether the current pass of a multi-target file is one to compile kernels for. Only the last
/// pass can be a scalar one, so skipping it leaves the -inl.h files' guards in step.
#define LOWCAST_IS_SIMD_TARGET ((HWY_TARGET & LOWCAST_SIMD_TARGETS) != 0)

/// For a lambda that handles vectors. Left to itself, GCC calls one that is used twice, and its
/// vectors then pass through memory: a loop can take three times as long.
#define LOWCAST_INLINE_LAMBDA HWY_ATTR __attribute__((always_inline))
