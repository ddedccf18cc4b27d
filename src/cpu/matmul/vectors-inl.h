// Vectors of kLanes, with the compiler's own operators. Included once by each instruction set.

using Floats = float __attribute__((vector_size(kLanes * 4)));
/// Unsigned, so that sums may wrap around.
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));
using UnsignedShorts = uint16_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
using SignedHalves = int16_t __attribute__((vector_size(kLanes * 2)));

using Table = std::array<uint8_t, 16>;

inline constexpr int kVectorBytes = kLanes * 4;
/// The vectors that hold a value for each row of a panel.
inline constexpr int kVectors = kPanelRows / kLanes;
inline constexpr uint32_t kTopBits = 0x80808080;

template <class Vector>
LOWCAST_INLINE Vector load(const void* from, int64_t index = 0) {
  Vector vector;
  std::memcpy(&vector, static_cast<const std::byte*>(from) + index * sizeof vector, sizeof vector);
  return vector;
}

template <class Vector>
LOWCAST_INLINE void store(void* to, int64_t index, Vector vector) {
  std::memcpy(static_cast<std::byte*>(to) + index * sizeof vector, &vector, sizeof vector);
}

LOWCAST_INLINE Words splat(uint32_t value) { return value - Words{}; }
LOWCAST_INLINE Floats splat(float value) { return value - Floats{}; }

LOWCAST_INLINE Floats to_floats(Words value) {
  return __builtin_convertvector(Ints(value), Floats);
}
LOWCAST_INLINE Words to_words(Floats value) { return Words(__builtin_convertvector(value, Ints)); }

/// The signed value of some bits of each lane.
LOWCAST_INLINE Words signed_field(Words lanes, int first_bit, int bits) {
  return Words(Ints(lanes << (32 - bits - first_bit)) >> (32 - bits));
}

LOWCAST_INLINE Shorts even_bytes(Words bytes) { return Shorts(UnsignedShorts(bytes) << 8) >> 8; }
LOWCAST_INLINE Shorts odd_bytes(Words bytes) { return Shorts(bytes) >> 8; }

LOWCAST_INLINE Words low_nibbles(Words bytes) { return bytes & 0x0F0F0F0F; }
LOWCAST_INLINE Words high_nibbles(Words bytes) { return (bytes >> 4) & 0x0F0F0F0F; }

/// Asks for the codes of each of kPanels well before their turn. With AVX-512, the most streams
/// come faster into the second-level cache than into the first.
template <int kPanels>
LOWCAST_INLINE void fetch_ahead(const std::byte* codes, int64_t bytes) {
  constexpr bool kToSecondLevel = kLanes == 16 && kPanels == kMostPanels;
  constexpr int64_t kDistance = kToSecondLevel ? 2048 : 2048 / kPanels;
  for (int64_t at = 0; at < bytes; at += 64) {
    __builtin_prefetch(codes + kDistance + at, 0, kToSecondLevel ? 2 : 3);
  }
}

LOWCAST_INLINE Floats scales_of(const Tile& tile, int panel, int64_t group, int vector) {
  return load<Floats>(tile.scales + panel * tile.scales_pitch, group * kVectors + vector);
}

LOWCAST_INLINE Floats zero_points_of(const Tile& tile, int panel, int64_t group, int vector) {
  return load<Floats>(tile.zero_points + panel * kScalesOfPanel, group * kVectors + vector);
}

/// Twice each e2m1 value is an integer.
constexpr Table doubled_float4(int offset) {
  Table table{};
  for (uint32_t code = 0; code < 16; ++code) {
    const float value = decode(row_of(Format::Float4E2M1FN), code);
    table[code] = static_cast<uint8_t>(static_cast<int>(2 * value) + offset);
  }
  return table;
}

/// A way to add up the products of four bytes in each lane. An instruction set overrides some of
/// it.
struct PlainDot {
  /// Whether it takes int8 weights signed. Other weights are small enough to be either.
  static constexpr bool kIsSigned = false;
  static constexpr bool kStartsInHalves = false;
  static constexpr bool kNeedsLeftovers = false;

  LOWCAST_INLINE static Words finish(Words sums) { return sums; }
};
