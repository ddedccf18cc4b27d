// AMX's eight registers, each of which holds a matrix.

struct alignas(64) MatrixShapes {
  uint8_t palette = 0;
  uint8_t unused[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

#include "cpu/matmul/amx_instructions-inl.h"

/// Shapes the registers for products of `depth` columns, and afterwards puts back the shapes that
/// the thread had. ggml, for one, sets its own only once.
class MatrixRegisters {
 public:
  explicit MatrixRegisters(int depth) {
    MatrixShapes own{.palette = 1};
    for (int i = 0; i < 8; ++i) {
      own.row_bytes[i] = static_cast<uint16_t>(i == 4 || i == 5 ? depth : kVectorBytes);
      own.rows[i] = static_cast<uint8_t>(i >= 6 ? depth / 4 : kSide);
    }
    store_shapes(found_);
    load_shapes(own);
  }
  ~MatrixRegisters() { load_shapes(found_); }
  MatrixRegisters(const MatrixRegisters&) = delete;
  MatrixRegisters& operator=(const MatrixRegisters&) = delete;

 private:
  MatrixShapes found_;
};

/// One or two matrices of bytes.
struct Matrices {
  const std::byte* first;
  int64_t pitch;  ///< The bytes from one row to the next.
  int64_t apart;  ///< Those from the first matrix to the second.
};

/// Registers 0 to 3 add up the products of each left matrix with each right one. A left one has
/// signed codes, row by row. A right one is laid out as a panel is.
template <int kLefts, int kRights, bool kRightsAreSigned>
struct Squares {
  using Sums = Words[kLefts][kRights][kSide];

  LOWCAST_INLINE static void clear() {
    for_each([]<int kLeft, int kRight>() { clear_matrix<2 * kLeft + kRight>(); });
  }

  LOWCAST_INLINE static void add(const Matrices& lefts, const Matrices& rights) {
    for_each([&]<int kLeft, int kRight>() {
      if constexpr (kRight == 0)
        load_matrix<4 + kLeft>(lefts.first + kLeft * lefts.apart, lefts.pitch);
      if constexpr (kLeft == 0)
        load_matrix<6 + kRight>(rights.first + kRight * rights.apart, rights.pitch);
      add_matrix_product<2 * kLeft + kRight, 4 + kLeft, 6 + kRight, kRightsAreSigned>();
    });
  }

  LOWCAST_INLINE static void save(Sums& sums) {
    for_each(
        [&]<int kLeft, int kRight>() { store_matrix<2 * kLeft + kRight>(sums[kLeft][kRight]); });
  }

 private:
  template <class Visit>
  LOWCAST_INLINE static void for_each(Visit visit) {
    visit.template operator()<0, 0>();
    if constexpr (kRights == 2) visit.template operator()<0, 1>();
    if constexpr (kLefts == 2) visit.template operator()<1, 0>();
    if constexpr (kLefts == 2 && kRights == 2) visit.template operator()<1, 1>();
  }
};

/// Calls `visit<kLefts, kRights>()` with as many matrices as these rows need, or two at most.
template <class Visit>
LOWCAST_INLINE void with_squares(int64_t lefts, int64_t rights, Visit visit) {
  if (lefts > kSide) {
    rights > kSide ? visit.template operator()<2, 2>() : visit.template operator()<2, 1>();
  } else {
    rights > kSide ? visit.template operator()<1, 2>() : visit.template operator()<1, 1>();
  }
}
