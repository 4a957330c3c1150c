#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "exceptions/report/facts.h"

namespace torchblame::detail {

/// How a floating-point format spells its non-finite values. A value is not finite if its
/// magnitude, `(bits & mask) ^ flip`, is at least `threshold`.
struct Encoding {
  std::uint64_t mask;
  std::uint64_t flip;
  std::uint64_t threshold;
  std::uint8_t width;  ///< In bytes.
  bool has_inf;        ///< If so, `threshold` itself is Inf, and the top bit is its sign.
};

inline constexpr Encoding kFloat64{0x7fffffffffffffff, 0, 0x7ff0000000000000, 8, true};
inline constexpr Encoding kFloat32{0x7fffffff, 0, 0x7f800000, 4, true};
inline constexpr Encoding kFloat16{0x7fff, 0, 0x7c00, 2, true};
inline constexpr Encoding kBFloat16{0x7fff, 0, 0x7f80, 2, true};
inline constexpr Encoding kFloat8E5M2{0x7f, 0, 0x7c, 1, true};
inline constexpr Encoding kFloat8E4M3{0x7f, 0, 0x7f, 1, false};
inline constexpr Encoding kFloat8Fnuz{0xff, 0x7f, 0xff, 1, false};
inline constexpr Encoding kFloat8E8M0{0xff, 0, 0xff, 1, false};

/// A strided array. Sizes and strides count elements of `lanes` values each: 2 for complex.
struct Layout {
  const std::byte* data;
  const Encoding* encoding;
  int lanes;
  std::span<const std::int64_t> sizes;
  std::span<const std::int64_t> strides;
};

/// The magnitude, as bits, from which a square comes near the end of the format's range. Narrow
/// formats have none, as their ordinary values are that large.
constexpr std::uint64_t huge_magnitude_of(const Encoding& encoding) {
  constexpr std::uint64_t kTwoToThe56 = 0x5b800000;
  if (encoding.threshold == kFloat32.threshold) return kTwoToThe56;
  return encoding.threshold == kBFloat16.threshold ? kTwoToThe56 >> 16 : encoding.threshold;
}

struct Scan {
  Kinds kinds = 0;
  std::uint64_t peak = 0;  ///< The largest magnitude, as bits.

  void merge(Scan other) {
    kinds |= other.kinds;
    peak = other.peak > peak ? other.peak : peak;
  }
};

enum class Isa : std::uint8_t { Portable, Avx2, Avx512 };

/// The widest instruction set that this processor runs.
Isa best_isa();

/// Scans `count` values that lie side by side.
Scan scan_dense(const std::byte* data, std::int64_t count, const Encoding& encoding);
Scan scan_dense(const std::byte* data, std::int64_t count, const Encoding& encoding, Isa isa);

Scan scan(const Layout& layout);

constexpr std::int64_t kWholeSampleBytes = 1024;
constexpr std::int64_t kSamplePieces = 4;
constexpr std::int64_t kSamplePieceBytes = 128;

/// Scans a few pieces of these values, since reading all of them would cost too much.
Scan scan_sample(std::span<const std::byte> bytes, const Encoding& encoding);

/// Scans the copies of `slice` that lie at these offsets from it, counted in elements.
Scan scan_at(const Layout& slice, std::span<const std::int64_t> offsets);

/// The exponent bits of each value in eight bytes, for a format of two bytes or more.
constexpr std::uint64_t exponents_of(const Encoding& encoding) {
  std::uint64_t exponents = encoding.threshold;
  for (int bits = 8 * encoding.width; bits < 64; bits *= 2) exponents |= exponents << bits;
  return exponents;
}

/// Answers only yes or no, and so is a fraction of the code of a scan. For small tensors, fetching
/// the code costs more than reading the values.
bool is_all_finite(std::span<const std::byte> bytes, std::uint64_t exponents);
bool is_all_finite(std::span<const std::byte> bytes, std::uint64_t exponents, Isa isa);

/// Calls `visit` with the offset, in elements, of each value of `kinds`, until it returns false.
void find_each(const Layout& layout, Kinds kinds, const std::function<bool(std::int64_t)>& visit);

}  // namespace torchblame::detail
