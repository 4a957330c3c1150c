#include "anomaly/tensors/scan.h"

#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <limits>
#include <vector>

namespace torchblame::detail {
namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();

template <class T>
const std::byte* bytes_of(const std::vector<T>& values) {
  return reinterpret_cast<const std::byte*>(values.data());
}

std::vector<Isa> runnable_isas() {
  std::vector<Isa> isas{Isa::Portable};
  if (best_isa() >= Isa::Avx2) isas.push_back(Isa::Avx2);
  if (best_isa() >= Isa::Avx512) isas.push_back(Isa::Avx512);
  return isas;
}

struct Planted {
  const Encoding* encoding;
  std::uint64_t bits;
  Kinds expected;
};

TEST(Scan, FindsOneValueAtEveryPositionWithEveryInstructionSet) {
  const std::vector<Planted> cases{{&kFloat32, 0x7f800000, kPosInf},
                                   {&kFloat32, 0xff800000, kNegInf},
                                   {&kFloat32, 0xffc00000, kNaN},
                                   {&kFloat32, 0xff7fffff, 0},
                                   {&kFloat64, 0x7ff0000000000001, kNaN},
                                   {&kFloat64, 0xfff0000000000000, kNegInf},
                                   {&kFloat64, 0xffefffff7fc07c00, 0},
                                   {&kFloat16, 0x7c00, kPosInf},
                                   {&kFloat16, 0x7bff, 0},
                                   {&kBFloat16, 0xff80, kNegInf},
                                   {&kBFloat16, 0x7c00, 0},
                                   {&kFloat8E5M2, 0xfc, kNegInf},
                                   {&kFloat8E4M3, 0xff, kNaN},
                                   {&kFloat8E4M3, 0x7e, 0},
                                   {&kFloat8Fnuz, 0x80, kNaN},
                                   {&kFloat8Fnuz, 0xff, 0},
                                   {&kFloat8E8M0, 0xff, kNaN}};
  for (const Isa isa : runnable_isas()) {
    for (const auto& [encoding, bits, expected] : cases) {
      for (const std::int64_t count : {1, 3, 16, 33, 64, 257, 600}) {
        for (std::int64_t position = 0; position < count; ++position) {
          std::vector<std::byte> data(static_cast<std::size_t>(count * encoding->width));
          std::memcpy(data.data() + (position * encoding->width), &bits, encoding->width);
          ASSERT_EQ(scan_dense(data.data(), count, *encoding, isa).kinds, expected)
              << std::hex << bits << std::dec << " at " << position << " of " << count;
          if (encoding->width == 1) continue;
          ASSERT_EQ(is_all_finite(data, exponents_of(*encoding), isa), expected == 0)
              << std::hex << bits << std::dec << " at " << position << " of " << count;
        }
      }
    }
  }
}

TEST(Scan, TellsAllKindsApartAcrossBlocks) {
  std::vector<float> values(20001, 1);
  values[0] = -kInf;
  values[1] = std::numeric_limits<float>::quiet_NaN();
  values.back() = kInf;
  for (const Isa isa : runnable_isas()) {
    EXPECT_EQ(scan_dense(bytes_of(values), std::ssize(values), kFloat32, isa).kinds, kAllKinds);
  }
}

TEST(Scan, GivesTheLargestMagnitude) {
  std::vector<float> values(5000, 1);
  values[4321] = -8;
  EXPECT_EQ(scan_dense(bytes_of(values), std::ssize(values), kFloat32).peak, 0x41000000U);
}

TEST(Scan, ReadsOnlyTheElementsOfAStridedView) {
  std::vector<float> values(24, 0);
  values[13] = kInf;
  const std::array<std::int64_t, 2> sizes{4, 3};
  const std::array<std::int64_t, 2> strides{6, 2};
  const Layout even{bytes_of(values), &kFloat32, 1, sizes, strides};
  const Layout odd{bytes_of(values) + sizeof(float), &kFloat32, 1, sizes, strides};
  EXPECT_EQ(scan(even).kinds, 0);
  EXPECT_EQ(scan(odd).kinds, kPosInf);

  std::vector<std::int64_t> offsets;
  find_each(odd, kInfs, [&](std::int64_t offset) {
    offsets.push_back(offset);
    return true;
  });
  EXPECT_EQ(offsets, std::vector<std::int64_t>{12});
}

}  // namespace
}  // namespace torchblame::detail
