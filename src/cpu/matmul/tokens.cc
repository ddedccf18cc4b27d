#include "cpu/matmul/tokens.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/off_stack.h"

namespace lowcast::cpu::matmul {
namespace {

// A step's eight codes are handled as one integer.
constexpr uint64_t kEachByte = 0x0101010101010101;
constexpr uint64_t kEachPair = 0x0001000100010001;

/// The codes of a step that belong to the run, and 0 for the others.
uint64_t codes_of_step(const std::byte* row, const Run& run, int64_t column) {
  if (column >= run.begin && column + kStepColumns <= run.end) {
    return load_unaligned<uint64_t>(row + column);
  }
  std::array<std::byte, kStepColumns> part{};
  const int64_t begin = std::max<int64_t>(column, run.begin);
  std::copy(row + begin, row + std::min<int64_t>(column + kStepColumns, run.end),
            part.begin() + (begin - column));
  return std::bit_cast<uint64_t>(part);
}

uint64_t even_columns(uint64_t codes) {
  codes &= 0xFF * kEachPair;
  codes = (codes | codes >> 8) & 0x0000FFFF0000FFFF;
  return (codes | codes >> 16) & 0xFFFFFFFF;
}

/// 256 more than the sum of each two neighbours, in 16 bits.
uint64_t sums_of_pairs(uint64_t codes) {
  const uint64_t biased = codes ^ (0x80 * kEachByte);
  return (biased & 0xFF * kEachPair) + (biased >> 8 & 0xFF * kEachPair);
}

/// The second code of each pair whose sum is over 128 in magnitude.
uint64_t saturating_codes(uint64_t codes, uint64_t sums) {
  const uint64_t too_great = sums + (0x8000 - 385) * kEachPair;
  const uint64_t too_small = ~(sums + (0x8000 - 128) * kEachPair);
  return codes & (((too_great | too_small) >> 15 & kEachPair) * 0xFF00);
}

int32_t start_of(const Arrangement& arrangement, bool has_zero_points, int32_t first_halves,
                 int32_t second_halves) {
  if (has_zero_points) return first_halves + second_halves;
  const auto first = static_cast<uint32_t>(-arrangement.offset * first_halves);
  const auto second = static_cast<uint32_t>(-arrangement.offset * second_halves);
  return static_cast<int32_t>(arrangement.starts_in_halves ? (first & 0xFFFF) | second << 16
                                                           : first + second);
}

}  // namespace

std::pmr::vector<Run> runs_of(const PackedShape& weight, int64_t run_length,
                              std::pmr::memory_resource* memory) {
  std::pmr::vector<Run> runs(memory);
  runs.reserve(weight.columns / weight.group + weight.columns / run_length + 1);
  int32_t steps_before = 0;
  for_each_run(weight, run_length, [&](int32_t begin, int32_t end, int32_t group) {
    const auto first = static_cast<int32_t>(begin / kStepColumns);
    const auto steps = static_cast<int32_t>(ceil_div(end, kStepColumns) - first);
    runs.push_back({first, steps, group, steps_before, begin, end});
    steps_before += steps;
  });
  return runs;
}

void add_bands(Span tokens, int64_t most_in_tile, int64_t group, std::pmr::vector<Band>& bands) {
  const int64_t count = ceil_div(tokens.size(), kBandTokens);
  for (int64_t i = 0; i < count; ++i) {
    bands.push_back({tokens.piece(i, count, most_in_tile), most_in_tile, group});
  }
}

ArrangedTokens::ArrangedTokens(const Runtime& runtime, const TokenSource& source,
                               std::span<const Run> runs, std::span<const Band> bands,
                               const std::optional<Arrangement>& arrangement)
    : source_(source), runs_(runs), arrangement_(arrangement) {
  const int64_t steps = runs.empty() ? 0 : runs.back().steps_before + runs.back().steps;
  const int64_t together = arrangement ? arrangement->steps_together : 1;
  token_bytes_ = bytes_before(std::ssize(runs), ceil_div(steps, together) * together);
  // AMX reads 16 tokens, however many are left.
  bytes_ = {runtime.scratch, source.tokens * token_bytes_ + 16 * kAmxDepth};
  if (!arrangement) is_finite_ = {runtime.scratch, source.tokens};
  if (arrangement && arrangement->needs_leftovers) {
    leftovers_pitch_ = 2 * steps + 1;
    leftovers_ = {runtime.scratch, source.tokens * leftovers_pitch_};
  }
  runtime.split(source.tokens, 1, 2 * source.tokens * source.columns, [&](Span some) {
    for (const Band& band : bands) {
      if (band.tokens.end <= some.begin || band.tokens.begin >= some.end) continue;
      band.for_each_tile([&](Span tile) {
        // Threads share a tile only if its tokens do not share each cache line.
        if (together == 1 && (tile.begin < some.begin || tile.begin >= some.end)) return;
        const Span own = together == 1
                             ? tile
                             : Span{std::max(tile.begin, some.begin), std::min(tile.end, some.end)};
        for (int64_t token = own.begin; token < own.end; ++token) {
          arrangement_ ? arrange_codes(tile, token) : arrange_floats(*runtime.kernels, tile, token);
        }
      });
    }
  });
}

void ArrangedTokens::arrange_codes(Span tile, int64_t token) const {
  static_assert(sizeof(RunHeader) == kStepColumns, "a header takes the place of a step");
  const Arrangement arrangement = *arrangement_;  // NOLINT(bugprone-unchecked-optional-access)
  const TokenSource source = source_;
  const std::byte* row = source.x.data + token * source.columns;
  const int64_t first_block = token * ceil_div(source.columns, kActivationBlock);
  const int64_t together = arrangement.steps_together;
  const int64_t place = (token - tile.begin) * kStepColumns;
  const int64_t pitch = tile.size() * together * kStepColumns;
  std::byte* to = bytes_.data() + tile.begin * token_bytes_ + place * together;
  Leftover* leftover = leftovers_.data() + token * leftovers_pitch_;

  int32_t index = 0;
  for (const Run run : runs_) {
    std::byte* header = to - place * (together - 1);
    to += pitch;
    int64_t beside = 0;
    int32_t first_halves = -512 * run.steps;
    int32_t second_halves = first_halves;
    for (int32_t step = run.first_step; step < run.first_step + run.steps; ++step) {
      uint64_t codes = codes_of_step(row, run, step * kStepColumns);
      if (arrangement.splits_parity) codes = even_columns(codes) | even_columns(codes >> 8) << 32;
      const uint64_t sums = sums_of_pairs(codes);
      const auto halves = static_cast<int32_t>((sums & 0xFFFFFFFF) + (sums >> 32));
      first_halves += halves & 0xFFFF;
      second_halves += halves >> 16;
      const uint64_t left = arrangement.needs_leftovers ? saturating_codes(codes, sums) : 0;
      for (int32_t half = 0; left != 0 && half < 2; ++half) {
        *leftover = {index, 2 * (step - run.first_step) + half,
                     static_cast<int32_t>(left >> (32 * half))};
        leftover += leftover->codes != 0 ? 1 : 0;
      }
      store_unaligned(to, beside, codes ^ left);
      if (++beside < together) continue;
      beside = 0;
      to += pitch;
    }
    for (; beside != 0 && beside < together; ++beside) store_unaligned(to, beside, uint64_t{0});
    const int64_t block = first_block + run.begin / kActivationBlock;
    const float scale =
        source.block_scale ? load_unaligned<float>(source.block_scale.data, block) : 1;
    store_unaligned(
        header, 0,
        RunHeader{start_of(arrangement, source.has_zero_points, first_halves, second_halves),
                  scale * source.unit});
    ++index;
  }
  if (arrangement.needs_leftovers) leftover->run = kNoRun;
}

void ArrangedTokens::arrange_floats(const Kernels& kernels, Span tile, int64_t token) const {
  constexpr int64_t kStepBytes = kStepColumns * sizeof(float);
  const Source row = source_.x + token * source_.columns;
  const int64_t blocks = ceil_div(source_.columns, kActivationBlock);
  std::byte* to = bytes_.data() + tile.begin * token_bytes_ + (token - tile.begin) * kStepBytes;
  const OffStackArray<float, kTile> buffer;
  float* values = buffer->data();
  Range range = Range::of(0);
  // No run crosses a multiple of kLongestFloatRun.
  auto run = runs_.begin();
  Span{0, source_.columns}.for_each_tile(kTile, [&](Span part) {
    Rescaling rescaling;
    if (source_.block_scale) rescaling.enabled = true;
    part.for_each_tile(source_.block_scale ? kActivationBlock : kTile, [&](Span block) {
      if (source_.block_scale) {
        rescaling.scale.value =
            source_.block_scale[token * blocks + block.begin / kActivationBlock];
      }
      kernels.convert(row + block.begin, block.size(), rescaling, /*stream=*/false,
                      Sink::of(values + (block.begin - part.begin)));
    });
    range.merge(kernels.range(Source::of(values), part.size(), /*magnitudes=*/true));
    for (; run != runs_.end() && run->begin < part.end; ++run) {
      for (int64_t i = 0; i < run->steps; ++i, to += tile.size() * kStepBytes) {
        const int64_t column = (run->first_step + i) * kStepColumns;
        const float* step = values + (column - part.begin);
        if (column >= run->begin && column + kStepColumns <= run->end) {
          std::memcpy(to, step, kStepBytes);
          continue;
        }
        for (int64_t j = 0; j < kStepColumns; ++j) {
          store_unaligned(to, j, column + j >= run->begin && column + j < run->end ? step[j] : 0);
        }
      }
    }
  });
  is_finite_[token] = is_finite(range.amax());
}

}  // namespace lowcast::cpu::matmul
