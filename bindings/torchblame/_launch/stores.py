"""Tells from a job's store which job it is, and how its ranks can reach each other."""

import hashlib
import os
from typing import Any, NamedTuple, Self

import torch

from torchblame._launch.records import job_of_process, namespace_of


class Address(NamedTuple):
    key: bytes  # It is the same for all ranks of the job on one machine.
    store: object  # This is None if it is written in Python, and so would need the GIL.
    host: str
    port: int
    prefix: str
    path_prefix: bytes

    @classmethod
    def of(cls, store: Any, number: int, report: str | None) -> Self:
        """The process has joined ``number`` jobs with this one."""
        c10d: Any = torch.distributed
        base, host, port = store, "", 0
        while type(base) is c10d.PrefixStore:
            base = base.underlying_store
        if type(base) is c10d.TCPStore:
            host, port = base.host, base.port
            where = f"{host}:{port} {namespace_of('net')}"
        elif type(base) is c10d.FileStore:
            where = os.path.realpath(base.path)
        else:
            store, where = None, job_of_process() or str(os.getppid())
        attempt = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}/{number}"
        name = f".torchblame-{_digest(f'{job_of_process()} {report} {attempt}')}-rank"
        path = os.path.join(os.path.dirname(report), name) if report else ""
        key = _digest(f"{where} {attempt}").encode()
        return cls(key, store, host, port, f"torchblame/{attempt}/", os.fsencode(path))


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
