"""Decides whether a graph may be run again, and what it does to its inputs."""

from typing import Any

import torch
from torch.nn import functional

# The names of reasons and of uses mirror `SecondRunEnd` and `InputUse` of the extension.

_COLLECTIVES = ("c10d", "_c10d_functional", "_dtensor", "fsdp", "symm_mem")
_HARMLESS_NAMESPACES = {"aten", "prims"}
_HARMLESS_PACKAGES = {"torch", "_operator", "operator", "builtins", "math", "einops"}
_HARMLESS_HIGHER_ORDER_OPS = {
    "associative_scan",
    "autograd_function_apply",
    "cond",
    "flex_attention",
    "invoke_subgraph",
    "map_impl",
    "scan",
    "tag_activation_checkpoint",
    "while_loop",
    "wrap",
}
# These parts of torch call the program, or change what all of its threads see.
_STATEFUL_MODULES = (
    "torch._dynamo.external_utils",
    "torch._dynamo.graph_bytecode_inputs",
    "torch._dynamo.trace_rules",
    "torch._dynamo.variables",
    "torch._higher_order_ops",
    "torch.accelerator",
    "torch.autograd.profiler",
    "torch.cuda",
    "torch.random",
)
_STATEFUL_NAMES = (
    "_set_",
    "set_",
    "_enter_dual_level",
    "_print",
    "print",
    "record_stream",
    "backward",
)
_SETTINGS_OF_THREAD = (
    "_set_grad_enabled",
    "_set_fwd_grad_enabled",
    "set_inplace_requires_grad_allowed",
)


def name_of(target: object) -> str:
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def only_chooses_kernels(target: object) -> bool:
    """These settings are the whole process's, and a second run does without them."""
    return name_of(target).startswith(("_set_sdp_", "_sdpa_kernel"))


def _refusal_of_target(target: object) -> str | None:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return None if target.name() in _HARMLESS_HIGHER_ORDER_OPS else "calls_other_code"
    op_name = getattr(target, "_qualified_op_name", None) or getattr(target, "_name", "")
    namespace, is_op, _ = str(op_name).partition("::")
    module = "torch" if is_op or isinstance(target, str) else getattr(target, "__module__", None)
    module = module or getattr(target, "__objclass__", type(target)).__module__
    if (is_op and namespace.startswith(_COLLECTIVES)) or module.startswith("torch.distributed"):
        return "communicates"
    name = name_of(target)
    is_harmless = (
        (not is_op or namespace in _HARMLESS_NAMESPACES)
        and module.partition(".")[0] in _HARMLESS_PACKAGES
        and not module.startswith(_STATEFUL_MODULES)
        and (not name.startswith(_STATEFUL_NAMES) or name in _SETTINGS_OF_THREAD)
    )
    return None if is_harmless or only_chooses_kernels(target) else "calls_other_code"


def _is_written(node: Any) -> bool:
    example = node.meta.get("example_value")
    return isinstance(example, torch.Tensor) and not example.is_inference() and example._version > 0


def refusal_of(node: Any) -> str | None:
    """The reason for which a graph with this node must not be run again."""
    if hasattr(node.meta.get("example_value"), "__tensor_flatten__"):
        return "has_unusual_input"  # The ops of a DTensor communicate unseen.
    if node.op == "call_module":
        return "calls_other_code"
    if node.op == "get_attr" and _is_written(node):  # An optimizer's weights come like this.
        return "overwrites"
    if not node.op.startswith("call_"):
        return None
    # A write through `data` leaves the version of the input alone.
    if name_of(node.target) == "_get_data_attr" and _is_written(node):
        return "overwrites"
    return _refusal_of_target(node.target)


def _updates_statistic(user: Any, node: Any) -> bool:
    if user.target in (functional.batch_norm, functional.instance_norm):
        training = user.kwargs.get("training", user.kwargs.get("use_input_stats"))
        given = (*user.args[1:3], user.kwargs.get("running_mean"), user.kwargs.get("running_var"))
        return node in given and (user.args[5] if len(user.args) > 5 else training) is True
    # A layer counts its batches like this.
    is_count = user.target == "add_" and user.args == (node, 1) and not user.users
    return is_count and not node.meta["example_value"].is_floating_point()


def use_of(placeholder: Any) -> str:
    updates = [_updates_statistic(user, placeholder) for user in placeholder.users]
    if updates and all(updates):
        return "statistic"
    return "written" if any(updates) or _is_written(placeholder) else "read"
