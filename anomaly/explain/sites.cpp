#include "anomaly/explain/sites.h"

#include "anomaly/explain/locate.h"
#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

// True if a program that has called `function` has in effect called this op itself.
bool stands_for(const std::string& function, const std::string& op, Family family) {
  const std::string name = "aten::" + function;
  if (function.empty() || stem_of(name) == op || op == "linalg_" + function || op == "r" + function)
    return true;
  const Family own = row_of(name).family;
  // `1 / x` takes the reciprocal.
  return (own != Family::Other && own == family) ||
         (own == Family::Divide && family == Family::Reciprocal);
}

void set_forward_op(OpSite& site, std::string op) {
  site.forward_op = std::move(op);
  site.forward_family = row_of("aten::" + site.forward_op).family;
  site.is_inner = !stands_for(site.called.function, site.forward_op, site.forward_family);
}

}  // namespace

OpSite site_of(const OpInfo* op, Called called, std::string_view node) {
  OpSite site{.node = std::string(node), .called = std::move(called)};
  if (op != nullptr) {
    site.op = op->stem;
    site.family = op->family;
  }
  site.is_inner = !stands_for(site.called.function, site.op, site.family);
  // The node of a compiled graph stands for all of its ops.
  if (site.called.is_derivative && node != "CompiledFunctionBackward")
    set_forward_op(site, op_of_node(node));
  return site;
}

OpSite site_of(const OpInfo* op, const Context& context) {
  Diagnosis scratch;
  blame_context(scratch, context);
  OpSite site = site_of(op, scratch.evidence.called, context.node_name);
  if (site.called.is_derivative && !context.scripted_op.empty())
    set_forward_op(site, std::string(context.scripted_op));
  return site;
}

Called called_at_origin(Frames stack) {
  Called called = called_at(stack);
  called.library = package_at(stack);
  return called;
}

}  // namespace torchblame::detail
