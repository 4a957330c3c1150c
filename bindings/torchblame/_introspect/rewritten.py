"""Tells Dynamo's rewritten code from the code that the program has written."""

import sys
from types import CodeType


def _before_rewriting(code: CodeType) -> CodeType:
    originals = getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", {})
    found: CodeType = originals.get(code, code)
    return found


def is_rewritten(code: CodeType) -> bool:
    return _before_rewriting(code) is not code


def is_resumed(code: CodeType) -> bool:
    """True for the function in which Dynamo goes on after a graph break."""
    return code.co_name.startswith("torch_dynamo_resume")


def as_written(code: CodeType) -> CodeType:
    code = _before_rewriting(code)
    cache = getattr(
        sys.modules.get("torch._dynamo.resume_execution"), "ContinueExecutionCache", None
    )
    resumed = getattr(cache, "generated_code_metadata", {}).get(code)
    return code if resumed is None else as_written(resumed.code)
