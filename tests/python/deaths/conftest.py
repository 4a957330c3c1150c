import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

NATIVE = r"""
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int read_at(volatile int* address) { return *address; }
int divide(volatile int zero) { return 7 / zero + raise(SIGFPE); }  /* ARM does not trap. */
void trap(void) { __builtin_trap(); }
int recurse(int depth) { volatile char page[512]; return page[depth % 2] + recurse(depth + 1); }
void free_twice(void) {
  void* volatile block = malloc(4000);
  void* volatile fence = malloc(4000);
  free(block), free(block), free(fence);
}
static void* crash_soon(void* none) { usleep(50000); return (void*)(long)read_at(none); }
void crash_on_own_thread(void) { pthread_t thread; pthread_create(&thread, 0, crash_soon, 0); }
static void exit_with_77(int signal) { _exit(77); }
void handle_faults(void) { signal(SIGSEGV, exit_with_77); }
"""


@pytest.fixture(scope="session")
def native_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "libkernels.so"
    command = ["gcc", "-shared", "-fPIC", "-w", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=NATIVE, text=True, check=True)
    return path


@pytest.fixture(autouse=True)
def records(monkeypatch, native_library):
    """Gives each test its own folder of records, whose path is short enough for sockets."""
    folder = Path(tempfile.mkdtemp())
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("KERNELS", str(native_library))
    yield lambda: sorted(folder.glob("*.record"))
    shutil.rmtree(folder, ignore_errors=True)
