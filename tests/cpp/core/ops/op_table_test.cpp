#include "anomaly/ops/op_table.h"

#include <gtest/gtest.h>

#include <set>

namespace torchblame::detail {
namespace {

TEST(OpTable, HasOneRowForEachOp) {
  std::set<std::string_view> stems;
  for (const OpRow& row : op_rows()) EXPECT_TRUE(stems.insert(row.stem).second) << row.stem;
}

TEST(OpTable, VariantsShareARow) {
  for (const char* name : {"aten::div", "aten::div_", "aten::_foreach_div_"}) {
    EXPECT_EQ(row_of(name).family, Family::Divide) << name;
  }
}

TEST(OpTable, APartOfANameMeansNothing) {
  EXPECT_EQ(row_of("aten::resize_").watch, Watch::Never);
  for (const char* name : {"images::resize_image", "images::resize", "my_profiler::empty"}) {
    EXPECT_EQ(row_of(name).watch, Watch::BySchema) << name;
  }
  EXPECT_EQ(row_of("mine::softmax").traits, 0);
}

TEST(OpTable, ABuiltInNodeFindsTheRowOfItsOp) {
  EXPECT_EQ(row_of_node("Log10Backward0").family, Family::Log);
  EXPECT_EQ(row_of_node("MaskedFillBackward1").family, Family::MaskedFill);
  EXPECT_EQ(row_of_node("SqrtBackward").family, Family::Other);  // This is a user's Function.
  EXPECT_EQ(row_of_node("").family, Family::Other);
}

}  // namespace
}  // namespace torchblame::detail
