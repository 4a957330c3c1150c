#pragma once

#include <optional>
#include "anomaly/makers/making.h"
#include "exceptions/rejected.h"

namespace torchblame::detail {

/// The making to which something has been followed. It is valid while its `History` lives.
struct Lead {
  const Making* making;
  Reach reach;
  std::optional<Form> before;  ///< The main operand of its call had this form.
  Form after;
};

/// The lead for a making whose operands do not have what is followed.
inline Lead end_at(const Making& making) {
  Lead lead{&making, Reach::Introduced, std::nullopt, making.result.form};
  if (making.act == Act::Adopts || making.has_more_operands) lead.reach = Reach::Earliest;
  if (!making.operands().empty()) lead.before = making.operands().front().form;
  return lead;
}

/// The lead for a making that has only passed on what is followed, from a tensor that is not known.
inline std::optional<Lead> lost_after(const Making* making) {
  if (making == nullptr) return std::nullopt;
  return Lead{making, Reach::Earliest, std::nullopt, making->result.form};
}

}  // namespace torchblame::detail
