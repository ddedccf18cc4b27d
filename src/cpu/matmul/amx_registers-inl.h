// AMX's eight registers, each of which holds a matrix. They are reached through assembly, since the
// intrinsics of GCC 12 do not tell it which memory they read.

/// Shapes the registers for products of `depth` columns, and afterwards puts back the shapes that
/// the thread had. ggml, for one, sets its own only once.
class MatrixRegisters {
 public:
  explicit MatrixRegisters(int depth) {
    Shapes own{.palette = 1};
    for (int i = 0; i < 8; ++i) {
      own.row_bytes[i] = static_cast<uint16_t>(i == 4 || i == 5 ? depth : kVectorBytes);
      own.rows[i] = static_cast<uint8_t>(i >= 6 ? depth / 4 : kSide);
    }
    asm volatile("sttilecfg %0" : "=m"(found_));
    asm volatile("ldtilecfg %0" : : "m"(own));
  }
  ~MatrixRegisters() { asm volatile("ldtilecfg %0" : : "m"(found_)); }
  MatrixRegisters(const MatrixRegisters&) = delete;
  MatrixRegisters& operator=(const MatrixRegisters&) = delete;

 private:
  struct alignas(64) Shapes {
    uint8_t palette;
    uint8_t unused[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  };

  Shapes found_{};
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
    for_each([]<int kLeft, int kRight>() {
      asm volatile("tilezero %%tmm%c0" : : "i"(2 * kLeft + kRight));
    });
  }

  LOWCAST_INLINE static void add(const Matrices& lefts, const Matrices& rights) {
    for_each([&]<int kLeft, int kRight>() {
      if constexpr (kRight == 0) fill<4 + kLeft>(lefts.first + kLeft * lefts.apart, lefts.pitch);
      if constexpr (kLeft == 0)
        fill<6 + kRight>(rights.first + kRight * rights.apart, rights.pitch);
      multiply<2 * kLeft + kRight, 4 + kLeft, 6 + kRight>();
    });
  }

  LOWCAST_INLINE static void save(Sums& sums) {
    for_each([&]<int kLeft, int kRight>() {
      asm volatile("tilestored %%tmm%c3, (%1,%2,1)"
                   : "=m"(sums[kLeft][kRight])
                   : "r"(sums[kLeft][kRight]), "r"(int64_t{kVectorBytes}), "i"(2 * kLeft + kRight));
    });
  }

 private:
  template <class Visit>
  LOWCAST_INLINE static void for_each(Visit visit) {
    visit.template operator()<0, 0>();
    if constexpr (kRights == 2) visit.template operator()<0, 1>();
    if constexpr (kLefts == 2) visit.template operator()<1, 0>();
    if constexpr (kLefts == 2 && kRights == 2) visit.template operator()<1, 1>();
  }

  template <int kRegister>
  LOWCAST_INLINE static void fill(const std::byte* from, int64_t pitch) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(from), "r"(pitch), "i"(kRegister)
                 : "memory");
  }

  template <int kSums, int kLeft, int kRight>
  LOWCAST_INLINE static void multiply() {
    if constexpr (kRightsAreSigned) {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
    } else {
      asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
    }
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
