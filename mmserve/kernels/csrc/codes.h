// The codes of quantised weights, and how they are unpacked in registers. See quantized.py.
//
// As in panel.h, a line is one word for each of a panel's 16 columns. A word holds that column's
// codes at kPerLine successive depths.
#pragma once

#include "storage.h"

namespace {

typedef uint16_t Halves __attribute__((vector_size(4 * kLanes)));

// Unsigned integers. Even depths are in a word's low half and odd ones in its high half, so a shift
// and a mask give the pair of int16 that `add_pair_products` takes.
template <int kCodeBits>
struct IntegerCodes {
  uint32_t word;
  static constexpr int kBits = kCodeBits, kPerLine = 32 / kBits, kMask = (1 << kBits) - 1;
  static constexpr float kScaleFactor = 1;

  static constexpr int shift(int depth) { return depth % 2 * 16 + depth / 2 * kBits; }

  // The codes at depths 2 * pair and 2 * pair + 1 of kLanes columns.
  static INLINE Ints read_pair(const IntegerCodes* words, int pair) {
    Halves shifted = load<Halves>(words) >> pair * kBits;
    return bit_cast<Ints>(pair == kPerLine / 2 - 1 ? shifted : shifted & uint16_t{kMask});
  }

  // As `read_pair` in one instruction, which leaves the codes `excess_bits` too far to the left.
  static INLINE Ints mask_pair(const IntegerCodes* words, int pair) {
    if (excess_bits(pair) == 0) return read_pair(words, pair);
    return load<Ints>(words) & (kMask * 0x10001 << excess_bits(pair));
  }
  static constexpr int excess_bits(int pair) { return pair == kPerLine / 2 - 1 ? 0 : pair * kBits; }

  static INLINE Vec read(const IntegerCodes* words, int depth, Ints zero_points) {
    return __builtin_convertvector((load<Ints>(words) >> shift(depth) & kMask) - zero_points, Vec);
  }

  // A group's zero points are as wide as the codes, and in the order of their columns.
  static constexpr int kZeroPointBytes = kPanelWidth * kBits / 8;
  // Those of weights that have none of their own: the middle code in every column.
  static constexpr uint64_t kMiddleWord = kBits == 4 ? 0x8888888888888888 : 0x8080808080808080;
  static constexpr uint64_t kMiddles[] = {kMiddleWord, kMiddleWord};

  static INLINE Ints read_zero_points(const uint8_t* group, int first) {
    const uint8_t* bytes = group + first * kBits / 8;
    if constexpr (kBits == 8) {
#if defined(__AVX512F__)
      return bit_cast<Ints>(_mm512_cvtepu8_epi32(load<__m128i>(bytes)));
#elif defined(__AVX2__)
      return bit_cast<Ints>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes))));
#else
      return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
#endif
    }
    Bits words = Bits{} + load<std::conditional_t<kLanes == 4, uint16_t, uint32_t>>(bytes);
    if constexpr (kLanes == 16) words = kLaneIds < 8 ? words : Bits{} + load<uint32_t>(bytes + 4);
    return bit_cast<Ints>(words >> kLaneIds % 8 * 4 & kMask);
  }
};

using Int4Codes = IntegerCodes<4>;
using Int8Codes = IntegerCodes<8>;

// An e4m3fn's bits, moved into a float16, stand for 1/256 of its value. The processor widens a
// subnormal float16 at full speed, whereas arithmetic on a subnormal float32 is slow.
struct Fp8Codes {
  uint8_t word;
  static constexpr int kPerLine = 1;
  static constexpr float kScaleFactor = 256;

  static constexpr int shift(int) { return 0; }

  static INLINE Vec read(const Fp8Codes* words, int, Ints) {
    typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
#if defined(__AVX512F__)
    Shorts codes = bit_cast<Shorts>(_mm256_cvtepi8_epi16(load<__m128i>(words)));
#elif defined(__AVX2__)
    Shorts codes = bit_cast<Shorts>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(words))));
#else
    typedef int8_t Bytes __attribute__((vector_size(kLanes)));
    Shorts codes = __builtin_convertvector(load<Bytes>(words), Shorts);
#endif
    Shorts halves = codes << 7 & 0xbfff;  // the mask clears the second copy of the sign
    return Float16::widen(reinterpret_cast<const Float16*>(&halves));
  }

  static constexpr int kZeroPointBytes = 0;
  static constexpr const uint64_t* kMiddles = nullptr;
  static INLINE Ints read_zero_points(const uint8_t*, int) { return Ints{}; }
};

}  // namespace
