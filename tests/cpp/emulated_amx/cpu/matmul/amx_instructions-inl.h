// Takes the place of the file of this name in src, so that the AMX kernels can be tested on a
// processor that has only AVX-512. It traps where the processor would raise an exception.

#define may_use_amx() true

inline thread_local MatrixShapes shapes_in_use;
inline thread_local Words matrices[8][kSide];

inline void load_shapes(const MatrixShapes& shapes) {
  shapes_in_use = shapes;
  std::memset(matrices, 0, sizeof matrices);
}

inline void store_shapes(MatrixShapes& shapes) { shapes = shapes_in_use; }

inline int rows_of_matrix(int index) {
  if (shapes_in_use.palette != 1 || shapes_in_use.rows[index] == 0) __builtin_trap();
  return shapes_in_use.rows[index];
}

template <int kRegister>
void clear_matrix() {
  std::fill_n(matrices[kRegister], rows_of_matrix(kRegister), Words{});
}

template <int kRegister>
void load_matrix(const std::byte* from, int64_t pitch) {
  for (int row = 0; row < rows_of_matrix(kRegister); ++row) {
    std::memcpy(&matrices[kRegister][row], from + row * pitch, shapes_in_use.row_bytes[kRegister]);
  }
}

template <int kRegister>
void store_matrix(Words (&square)[kSide]) {
  for (int row = 0; row < rows_of_matrix(kRegister); ++row) {
    std::memcpy(&square[row], &matrices[kRegister][row], shapes_in_use.row_bytes[kRegister]);
  }
}

template <int kSums, int kLeft, int kRight, bool kRightIsSigned>
void add_matrix_product() {
  const uint16_t* row_bytes = shapes_in_use.row_bytes;
  if (rows_of_matrix(kSums) != rows_of_matrix(kLeft) || row_bytes[kSums] != row_bytes[kRight] ||
      row_bytes[kLeft] != 4 * rows_of_matrix(kRight)) {
    __builtin_trap();
  }
  for (int row = 0; row < rows_of_matrix(kSums); ++row) {
    Words& sums = matrices[kSums][row];
    for (int quad = 0; quad < rows_of_matrix(kRight); ++quad) {
      const Words left = splat(matrices[kLeft][row][quad]);
      const Words right = matrices[kRight][quad];
      sums = kRightIsSigned ? add_signed_products(sums, right, left) : Dot::add(sums, right, left);
    }
  }
}
