// What the file of an instruction set includes first. It then opens a namespace, in which it
// - defines kLanes, kIntegerTile and kFloatTile, and includes vectors-inl.h;
// - defines multiply_add, widen_halves, extend, look_up, add_signed_products and DotFor;
// - and includes table-inl.h, which gives it kKernels.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "cpu/matmul/kernels.h"

// Only what lies between these two gets the instructions. Compiler flags would also give them to
// inline functions that other files share.
#define LOWCAST_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define LOWCAST_BEGIN_INSTRUCTIONS(names) \
  LOWCAST_PRAGMA(clang attribute push(__attribute__((target(names))), apply_to = function))
#define LOWCAST_END_INSTRUCTIONS LOWCAST_PRAGMA(clang attribute pop)
#else
#define LOWCAST_BEGIN_INSTRUCTIONS(names) \
  LOWCAST_PRAGMA(GCC push_options) LOWCAST_PRAGMA(GCC target(names))
#define LOWCAST_END_INSTRUCTIONS LOWCAST_PRAGMA(GCC pop_options)
#endif

#define LOWCAST_INLINE inline __attribute__((always_inline))

// Arrays of vectors stay in registers only if every loop over them is unrolled. Under sanitizers
// that would only make the build slow.
#ifdef NDEBUG
#define LOWCAST_UNROLL LOWCAST_PRAGMA(GCC unroll 16)
#else
#define LOWCAST_UNROLL
#endif
