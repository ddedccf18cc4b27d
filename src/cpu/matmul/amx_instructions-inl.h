// AMX's instructions. They are reached through assembly, since the intrinsics of GCC 12 do not tell
// it which memory they read. `make test-amx` puts an emulation in this file's place.

LOWCAST_INLINE void load_shapes(const MatrixShapes& shapes) {
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}

LOWCAST_INLINE void store_shapes(MatrixShapes& shapes) {
  asm volatile("sttilecfg %0" : "=m"(shapes));
}

template <int kRegister>
LOWCAST_INLINE void clear_matrix() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kRegister));
}

template <int kRegister>
LOWCAST_INLINE void load_matrix(const std::byte* from, int64_t pitch) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
               :
               : "r"(from), "r"(pitch), "i"(kRegister)
               : "memory");
}

template <int kRegister>
LOWCAST_INLINE void store_matrix(Words (&square)[kSide]) {
  asm volatile("tilestored %%tmm%c3, (%1,%2,1)"
               : "=m"(square)
               : "r"(square), "r"(int64_t{kVectorBytes}), "i"(kRegister));
}

template <int kSums, int kLeft, int kRight, bool kRightIsSigned>
LOWCAST_INLINE void add_matrix_product() {
  if constexpr (kRightIsSigned) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
  } else {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
  }
}
