#include "anomaly/ops/op_info.h"

#include <algorithm>
#include <map>
#include <utility>

#include "anomaly/base/shared_state.h"
#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

bool is_running_statistic(std::string_view argument) {
  return is_one_of(argument, {"running_mean", "running_var"});
}

}  // namespace

OpInfo describe_op(std::string name, std::vector<ArgumentInfo> arguments, bool is_pointwise,
                   bool is_seeded) {
  const OpRow& row = row_of(name);
  OpInfo op{.special = row.special,
            .growth = row.growth,
            .indexing = row.indexing,
            .family = row.family,
            .traits = row.traits,
            .math = row.math,
            .name = std::move(name),
            .arguments = std::move(arguments)};
  op.stem = stem_of(op.name);
  op.name.copy(op.recorded_name.data(), op.recorded_name.size());
  op.is_pseudo = !contains(op.name, "::");
  op.custom = !op.is_pseudo && !op.name.starts_with("aten::") && op.special != Special::Collective;
  if (is_pointwise) op.traits |= kPointwise;
  if (op.name.starts_with("aten::_foreach_")) {
    op.traits |= op.has(kReduces) ? kColumns : kColumns | kPointwise;
    op.growth = Growth::Unknown;
  }
  for (std::size_t i = 0; i < std::min<std::size_t>(op.arguments.size(), 64); ++i) {
    ArgumentInfo& argument = op.arguments[i];
    if (op.has(kFills) && argument.access == Access::Update) argument.access = Access::Overwrite;
    if (op.special == Special::BatchNorm && is_running_statistic(argument.name)) {
      argument.access = Access::Update;
    }
    if (argument.access != Access::Read) op.written |= std::uint64_t{1} << i;
    if (argument.access == Access::Overwrite) op.overwritten |= std::uint64_t{1} << i;
  }
  op.is_seeded = is_seeded;
  op.changes_only_view = row.watch == Watch::InPlace && op.written != 0;
  op.is_unusual = op.takes_indices() || op.special == Special::BatchNorm ||
                  op.special == Special::Collective || is_seeded || op.has(kAssertsFinite);
  op.needs_preparing = op.written != 0 || op.is_unusual;
  return op;
}

const OpInfo& pseudo_op(const std::string& name, std::vector<ArgumentInfo> arguments) {
  struct PseudoOps : std::map<std::string, OpInfo> {};
  std::string key = name;
  for (const ArgumentInfo& argument : arguments) key += " " + argument.name;
  OpInfo op = describe_op(name, std::move(arguments), false);
  op.custom = false;
  return Locked<PseudoOps>()->try_emplace(std::move(key), std::move(op)).first->second;
}

}  // namespace torchblame::detail
