#include "anomaly/tensors/storages.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>

#include "anomaly/base/progress.h"
#include "anomaly/tensors/storage_map.h"

namespace torchblame::detail {
namespace {

struct FakeStorage {
  std::size_t bytes = 0;
  bool is_alive = true;
  mutable int weak_references = 0;
};

const FakeStorage& fake_at(const void* address) {
  return *static_cast<const FakeStorage*>(address);
}

const StorageTraits kFake{[](const void* storage) {
                            ++fake_at(storage).weak_references;
                            return fake_at(storage).bytes;
                          },
                          [](const void* storage) { --fake_at(storage).weak_references; },
                          [](const void* storage) { return fake_at(storage).is_alive; }};

class Storages : public testing::Test {
 protected:
  WeakStorage make(std::size_t bytes) { return refer_to(&fakes.emplace_back(bytes), &kFake); }
  std::int64_t dead_and_pinned() const {
    return std::ranges::count_if(
        fakes, [](const auto& each) { return !each.is_alive && each.weak_references > 0; });
  }
  void TearDown() override {
    handles.clear();
    release_dead_storages(SIZE_MAX);
    for (const FakeStorage& each : fakes) EXPECT_EQ(each.weak_references, 0);
  }

  std::deque<FakeStorage> fakes;
  std::deque<WeakStorage> handles;
};

TEST_F(Storages, ALaterStorageAtTheSameAddressIsAnother) {
  const WeakStorage first = make(8);
  EXPECT_EQ(refer_to(&fakes[0], &kFake).id(), first.id());
  fakes[0].is_alive = false;
  EXPECT_FALSE(is_alive(first));
  release_dead_storages(1);
  ASSERT_EQ(fakes[0].weak_references, 0);
  fakes[0].is_alive = true;
  const WeakStorage second = refer_to(&fakes[0], &kFake);
  EXPECT_NE(second.id(), first.id());
  EXPECT_TRUE(second.refers_to(&fakes[0]) && !first.refers_to(&fakes[0]) && !is_alive(first));
  EXPECT_EQ(hold_if_alive(first), nullptr);
}

TEST_F(Storages, ALargeOneIsReleasedByTheNextThatIsMade) {
  for (int i = 0; i < 100; ++i) {
    handles.push_back(make(SweepSchedule::kPeriod));
    EXPECT_EQ(dead_and_pinned(), 0);
    fakes.back().is_alive = false;
  }
}

TEST_F(Storages, OneThatDiesOldIsReleasedInTime) {
  for (int i = 0; i < 1000; ++i) handles.push_back(make(8));
  fakes.front().is_alive = false;
  for (int i = 0; i < 2048; ++i) {
    handles.push_back(make(8));
    fakes.back().is_alive = false;
  }
  EXPECT_EQ(fakes.front().weak_references, 0);
  EXPECT_LE(dead_and_pinned(), 32);
}

TEST_F(Storages, AMapForgetsTheDeadAndKeepsTheLiving) {
  StorageMap<int> map;
  handles.push_back(make(8));
  map.obtain(handles[0], 7);
  for (int i = 0; i < 1000; ++i) {
    map.obtain(make(8));
    fakes.back().is_alive = false;
  }
  EXPECT_LT(map.size(), 64U);
  EXPECT_EQ(map.obtain(handles[0], 8), 7);
}

TEST_F(Storages, PinningsThatOverlapAreOfOneStorage) {
  const void* address = &fakes.emplace_back();
  const std::uint64_t start = next_tick();
  StorageIdentities storages({{address, start + 21, start + 30},
                              {address, start + 1, start + 10},
                              {address, start + 10, start + 19}},
                             &kFake);
  const WeakStorage first = storages.obtain(address, start + 1);
  EXPECT_TRUE(first && first.is_known_dead());
  EXPECT_EQ(storages.obtain(address, start + 19).id(), first.id());
  EXPECT_FALSE(storages.obtain(address, start + 20));
  EXPECT_EQ(storages.find(address, start + 21), nullptr);
  EXPECT_NE(storages.obtain(address, start + 21).id(), first.id());
  EXPECT_NE(storages.find(address, start + 30), nullptr);
}

TEST_F(Storages, APinningFindsTheIdentityThatItsStorageHadWhileItLived) {
  const std::uint64_t made = next_tick();
  handles.push_back(make(8));
  const std::uint64_t released = latest_tick();
  fakes[0].is_alive = false;
  release_dead_storages(1);
  const std::uint64_t reused = next_tick();
  StorageIdentities storages({{&fakes[0], made, released}, {&fakes[0], reused, reused}}, &kFake);
  EXPECT_EQ(storages.obtain(&fakes[0], made).id(), handles[0].id());
  EXPECT_NE(storages.obtain(&fakes[0], reused).id(), handles[0].id());
}

}  // namespace
}  // namespace torchblame::detail
