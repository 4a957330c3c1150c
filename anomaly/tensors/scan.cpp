#include "anomaly/tensors/scan.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

namespace torchblame::detail {
namespace {

// A block that turns out to hold a non-finite value is read again, from the L1 cache.
constexpr std::int64_t kBlockBytes = 16384;
constexpr std::int64_t kLineBytes = 64;
constexpr std::int64_t kMaxFetchedBytes = 512;
constexpr std::size_t kRowsAhead = 6;
constexpr std::int64_t kFindBlock = 256;
constexpr std::size_t kMaxRank = 65;

template <class T>
[[gnu::always_inline]] inline void load(T& into, const std::byte* from) {
  std::memcpy(&into, from, sizeof(T));
}

// Calls `work` with an unsigned integer as wide as a value.
template <class Work>
std::uint64_t with_word_of(const Encoding& encoding, Work work) {
  switch (encoding.width) {
    case 1:
      return work(std::uint8_t{});
    case 2:
      return work(std::uint16_t{});
    case 4:
      return work(std::uint32_t{});
    default:
      return work(std::uint64_t{});
  }
}

std::uint64_t bits_at(const std::byte* data, const Encoding& encoding) {
  return with_word_of(encoding, [data](auto bits) {
    load(bits, data);
    return static_cast<std::uint64_t>(bits);
  });
}

[[gnu::always_inline]] inline Scan scan_one(std::uint64_t bits, const Encoding& encoding) {
  const std::uint64_t magnitude = (bits & encoding.mask) ^ encoding.flip;
  if (magnitude < encoding.threshold) return {0, magnitude};
  if (magnitude > encoding.threshold || !encoding.has_inf) return {kNaN, magnitude};
  return {bits == magnitude ? kPosInf : kNegInf, magnitude};
}

// The two loops over `Bytes`-wide vectors of `T`. Both need at least one whole vector, and cover
// a ragged end by reading the last vector twice.
template <class T, std::size_t Bytes>
struct Vectors {
  typedef T Vector __attribute__((vector_size(Bytes)));  // NOLINT(modernize-use-using)
  static constexpr std::int64_t kStep = Bytes;
  static constexpr std::size_t kLanes = Bytes / sizeof(T);

  [[gnu::always_inline]] static void widen(Vector& peak, const std::byte* from, T mask, T flip) {
    Vector magnitude;
    load(magnitude, from);
    magnitude &= mask;
    if constexpr (sizeof(T) == 1) magnitude ^= flip;
    peak = peak > magnitude ? peak : magnitude;
  }

  [[gnu::always_inline]] static T peak(const std::byte* data, std::int64_t size, T mask, T flip) {
    Vector a{};
    Vector b{};
    Vector c{};
    Vector d{};
    std::int64_t at = 0;
    for (; at + (4 * kStep) <= size; at += 4 * kStep) {
      widen(a, data + at, mask, flip);
      widen(b, data + at + kStep, mask, flip);
      widen(c, data + at + (2 * kStep), mask, flip);
      widen(d, data + at + (3 * kStep), mask, flip);
    }
    for (; at < size; at += kStep) widen(a, data + std::min(at, size - kStep), mask, flip);
    a = a > b ? a : b;
    c = c > d ? c : d;
    a = a > c ? a : c;
    std::array<T, kLanes> lanes;
    std::memcpy(lanes.data(), &a, Bytes);
    T result = 0;
    for (const T lane : lanes) result = std::max(result, lane);
    return result;
  }

  [[gnu::always_inline]] static Kinds infs(const std::byte* data, std::int64_t size, T mask,
                                           T inf) {
    Vector positive{};
    Vector negative{};
    for (std::int64_t at = 0; at < size; at += kStep) {
      Vector bits;
      load(bits, data + std::min(at, size - kStep));
      positive |= bits == inf;
      negative |= bits == static_cast<T>(inf | ~mask);
    }
    const Vector found = (positive & T{kPosInf}) | (negative & T{kNegInf});
    Kinds kinds = 0;
    for (std::size_t i = 0; i < kLanes; ++i) kinds |= static_cast<Kinds>(found[i]);
    return kinds;
  }
};

template <class T, std::size_t Bytes>
[[gnu::always_inline]] inline Scan scan_as(const std::byte* data, std::int64_t count,
                                           const Encoding& encoding) {
  using Loops = Vectors<T, Bytes>;
  using Unsigned = std::make_unsigned_t<T>;
  const std::int64_t size = count * std::int64_t{sizeof(T)};
  Scan result;
  if (size < Loops::kStep) {
    for (std::int64_t at = 0; at < size; at += std::int64_t{sizeof(T)}) {
      Unsigned bits;
      load(bits, data + at);
      result.merge(scan_one(bits, encoding));
    }
    return result;
  }
  const auto mask = static_cast<T>(encoding.mask);
  // From the end, which the op has left in the cache, to the start, which the next op reads first.
  for (std::int64_t at = (size - 1) / kBlockBytes * kBlockBytes; at >= 0; at -= kBlockBytes) {
    const std::byte* block = data + std::min(at, size - Loops::kStep);
    const std::int64_t length = std::min<std::int64_t>(kBlockBytes, data + size - block);
    Scan found{
        0, static_cast<Unsigned>(Loops::peak(block, length, mask, static_cast<T>(encoding.flip)))};
    if (found.peak >= encoding.threshold) [[unlikely]] {
      if (found.peak > encoding.threshold || !encoding.has_inf) found.kinds = kNaN;
      if (encoding.has_inf && (result.kinds & kInfs) != kInfs) {
        found.kinds |= Loops::infs(block, length, mask, static_cast<T>(encoding.threshold));
      }
    }
    result.merge(found);
  }
  return result;
}

// Signed where the sign bit is masked off, since every instruction set compares those.
template <std::size_t Bytes>
[[gnu::always_inline]] inline Scan scan_with(const std::byte* data, std::int64_t count,
                                             const Encoding& encoding) {
  if (encoding.width == 4) return scan_as<std::int32_t, Bytes>(data, count, encoding);
  if (encoding.width == 2) return scan_as<std::int16_t, Bytes>(data, count, encoding);
  if (encoding.width == 8) return scan_as<std::int64_t, Bytes>(data, count, encoding);
  return scan_as<std::uint8_t, Bytes>(data, count, encoding);
}

// Adding one to an exponent of all ones carries into the sign bit, whatever the format.
template <std::size_t Bytes>
[[gnu::always_inline]] inline bool test_with(std::span<const std::byte> bytes,
                                             std::uint64_t exponents) {
  using Words = typename Vectors<std::uint64_t, Bytes>::Vector;
  // Each exponent lies within one of these lanes, so a maximum finds the largest of any format.
  using Lanes = typename Vectors<std::int16_t, Bytes>::Vector;
  constexpr std::size_t kUnrolled = 8;
  const std::uint64_t ones = exponents & ~(exponents << 1);
  const std::byte* at = bytes.data();
  std::size_t left = bytes.size();
  std::uint64_t carries = 0;
  if (left >= Bytes) {
    const auto mask = reinterpret_cast<Lanes>(Words{} + exponents);
    Lanes largest{};
    const auto widen = [&](std::size_t vectors) __attribute__((always_inline)) {
      for (; left >= vectors * Bytes; left -= vectors * Bytes, at += vectors * Bytes) {
#pragma GCC unroll 8
        for (std::size_t i = 0; i < vectors; ++i) {
          Lanes next;
          load(next, at + (i * Bytes));
          next &= mask;
          largest = largest > next ? largest : next;
        }
      }
    };
    widen(kUnrolled);
    widen(1);
    const Words sums = reinterpret_cast<Words>(largest) + ones;
    for (std::size_t i = 0; i < Bytes / sizeof(ones); ++i) carries |= sums[i];
  }
  const auto take = [&](auto word) {
    for (; left >= sizeof(word); left -= sizeof(word), at += sizeof(word)) {
      load(word, at);
      carries |= (word & exponents) + ones;
    }
  };
  take(std::uint64_t{});
  take(std::uint32_t{});
  take(std::uint16_t{});
  return (carries & (exponents + ones)) == 0;
}

struct Kernels {
  Scan (*scan)(const std::byte*, std::int64_t, const Encoding&);
  bool (*test)(std::span<const std::byte>, std::uint64_t);
};

bool test_portable(std::span<const std::byte> bytes, std::uint64_t exponents) {
  return test_with<16>(bytes, exponents);
}

Scan scan_portable(const std::byte* data, std::int64_t count, const Encoding& encoding) {
  return scan_with<16>(data, count, encoding);
}

#ifdef __x86_64__
[[gnu::target("avx2"), gnu::hot]] bool test_avx2(std::span<const std::byte> bytes,
                                                 std::uint64_t exponents) {
  return test_with<32>(bytes, exponents);
}

[[gnu::target("avx2")]] Scan scan_avx2(const std::byte* data, std::int64_t count,
                                       const Encoding& encoding) {
  return scan_with<32>(data, count, encoding);
}

[[gnu::target("avx512f,avx512bw")]] Scan scan_avx512(const std::byte* data, std::int64_t count,
                                                     const Encoding& encoding) {
  return scan_with<64>(data, count, encoding);
}
#endif

Kernels kernels_for([[maybe_unused]] Isa isa) noexcept {
#ifdef __x86_64__
  if (isa == Isa::Avx512) return {scan_avx512, test_avx2};
  if (isa == Isa::Avx2) return {scan_avx2, test_avx2};
#endif
  return {scan_portable, test_portable};
}

// One AVX-512 instruction can lower the core's clock, and so slow a program that uses none itself.
// AVX-512 is kept for data so large that torch's own kernels will have used it too.
constexpr std::int64_t kMinWideBytes = 32768;
const Kernels wide_kernels = kernels_for(best_isa());
const Kernels narrow_kernels = kernels_for(std::min(best_isa(), Isa::Avx2));

struct Dim {
  std::int64_t size;
  std::int64_t stride;
};

// Calls `visit(offset, dim)`, in values, for the longest runs that cover the layout, until it
// returns false.
template <class Visit>
void each_run(const Layout& layout, Visit visit) {
  std::array<Dim, kMaxRank> dims;
  std::size_t rank = 0;
  if (layout.lanes > 1) dims[rank++] = {layout.lanes, 1};
  for (std::size_t i = 0; i < layout.sizes.size(); ++i) {
    if (layout.sizes[i] == 0) return;
    if (layout.sizes[i] > 1 && layout.strides[i] != 0 && rank < kMaxRank) {
      dims[rank++] = {layout.sizes[i], layout.strides[i] * layout.lanes};
    }
  }
  std::ranges::sort(std::span(dims).first(rank), {}, &Dim::stride);
  Dim run = rank > 0 ? dims[0] : Dim{1, 1};
  std::size_t outer = 1;
  for (; outer < rank && dims[outer].stride == run.size * run.stride; ++outer) {
    run.size *= dims[outer].size;
  }
  std::array<std::int64_t, kMaxRank> index;
  std::fill_n(index.begin(), rank, 0);
  for (std::int64_t offset = 0; visit(offset, run);) {
    std::size_t i = outer;
    for (; i < rank && ++index[i] == dims[i].size; ++i) {
      offset -= (dims[i].size - 1) * dims[i].stride;
      index[i] = 0;
    }
    if (i >= rank) return;
    offset += dims[i].stride;
  }
}

// Scans the values at `position(i)` for each `i`. Only a value that is not finite gets a second
// look.
template <class Position>
Scan scan_apart(const std::byte* data, const Encoding& encoding, std::int64_t count,
                Position position) {
  const auto peak_of = [&](auto bits) {
    const auto mask = static_cast<decltype(bits)>(encoding.mask);
    const auto flip = static_cast<decltype(bits)>(encoding.flip);
    std::uint64_t peak = 0;
#pragma GCC unroll 4
    for (std::int64_t i = 0; i < count; ++i) {
      load(bits, data + (position(i) * std::int64_t{sizeof(bits)}));
      peak = std::max<std::uint64_t>(peak, (bits & mask) ^ flip);
    }
    return peak;
  };
  Scan result{0, with_word_of(encoding, peak_of)};
  for (std::int64_t i = 0; result.peak >= encoding.threshold && i < count; ++i) {
    result.merge(scan_one(bits_at(data + (position(i) * encoding.width), encoding), encoding));
  }
  return result;
}

Scan scan_run(const Layout& layout, std::int64_t offset, Dim run) {
  const Encoding& encoding = *layout.encoding;
  const std::byte* data = layout.data + (offset * encoding.width);
  if (run.stride == 1) return scan_dense(data, run.size, encoding);
  return scan_apart(data, encoding, run.size, [run](std::int64_t i) { return i * run.stride; });
}

}  // namespace

Isa best_isa() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bw") != 0) return Isa::Avx512;
  if (__builtin_cpu_supports("avx2") != 0) return Isa::Avx2;
#endif
  return Isa::Portable;
}

Scan scan_dense(const std::byte* data, std::int64_t count, const Encoding& encoding) {
  const bool is_wide = count * encoding.width >= kMinWideBytes;
  return (is_wide ? wide_kernels : narrow_kernels).scan(data, count, encoding);
}

Scan scan_dense(const std::byte* data, std::int64_t count, const Encoding& encoding, Isa isa) {
  return kernels_for(isa).scan(data, count, encoding);
}

[[gnu::hot]] bool is_all_finite(std::span<const std::byte> bytes, std::uint64_t exponents) {
  return narrow_kernels.test(bytes, exponents);
}

bool is_all_finite(std::span<const std::byte> bytes, std::uint64_t exponents, Isa isa) {
  return kernels_for(isa).test(bytes, exponents);
}

Scan scan(const Layout& layout) {
  Scan result;
  each_run(layout, [&](std::int64_t offset, Dim run) {
    result.merge(scan_run(layout, offset, run));
    return true;
  });
  return result;
}

Scan scan_sample(std::span<const std::byte> bytes, const Encoding& encoding) {
  if (std::ssize(bytes) <= kWholeSampleBytes)
    return scan_dense(bytes.data(), std::ssize(bytes) / encoding.width, encoding);
  std::array<std::byte, kSamplePieces * kSamplePieceBytes> pieces;
  const std::int64_t gap =
      std::ssize(bytes) / kSamplePieces / kSamplePieceBytes * kSamplePieceBytes;
  for (std::int64_t i = 0; i < kSamplePieces; ++i)
    std::copy_n(bytes.data() + (i * gap), kSamplePieceBytes,
                pieces.data() + (i * kSamplePieceBytes));
  return scan_dense(pieces.data(), std::ssize(pieces) / encoding.width, encoding);
}

Scan scan_at(const Layout& slice, std::span<const std::int64_t> offsets) {
  Scan result;
  each_run(slice, [&](std::int64_t start, Dim run) {
    if (run.size == 1) {
      result.merge(scan_apart(
          slice.data + (start * slice.encoding->width), *slice.encoding, std::ssize(offsets),
          [&](std::int64_t i) { return offsets[static_cast<std::size_t>(i)]; }));
      return true;
    }
    const auto start_of = [&](std::size_t i) { return start + (offsets[i] * slice.lanes); };
    const std::int64_t width = slice.encoding->width;
    const std::int64_t fetched = run.stride == 1 ? std::min(run.size * width, kMaxFetchedBytes) : 0;
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      // Rows lie on different pages, and waiting for each in turn would cost more than the scan.
      const std::byte* coming =
          slice.data + (start_of(std::min(i + kRowsAhead, offsets.size() - 1)) * width);
      for (std::int64_t at = 0; at < fetched; at += kLineBytes) __builtin_prefetch(coming + at);
      result.merge(scan_run(slice, start_of(i), run));
    }
    return true;
  });
  return result;
}

void find_each(const Layout& layout, Kinds kinds, const std::function<bool(std::int64_t)>& visit) {
  const Encoding& encoding = *layout.encoding;
  each_run(layout, [&](std::int64_t offset, Dim run) {
    for (std::int64_t start = 0; start < run.size; start += kFindBlock) {
      const Dim block{std::min(kFindBlock, run.size - start), run.stride};
      const std::int64_t first = offset + (start * run.stride);
      if ((scan_run(layout, first, block).kinds & kinds) == 0) continue;
      for (std::int64_t i = 0; i < block.size; ++i) {
        const std::int64_t at = first + (i * run.stride);
        const Scan one = scan_one(bits_at(layout.data + (at * encoding.width), encoding), encoding);
        if ((one.kinds & kinds) != 0 && !visit(at / layout.lanes)) return false;
      }
    }
    return true;
  });
}

}  // namespace torchblame::detail
