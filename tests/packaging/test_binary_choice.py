"""Python and CMake pick the binary that fits torch, and refuse any other torch."""

import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

import torchblame
from support import ROOT, python
from torchblame import _binary_choice

PACKAGE = Path(torchblame.__file__).parent
RELEASE = torch.__version__.partition("+")[0]
SHOW_MAPS = "import atexit; atexit.register(lambda: print(open('/proc/self/maps').read()))\n"
is_official = pytest.mark.skipif(
    "+official" not in _binary_choice.build_name(), reason="this torch is not PyTorch's own build"
)


def ours_in(maps):
    return {
        line.rpartition("/torchblame/")[2] for line in maps.splitlines() if str(PACKAGE) in line
    }


@pytest.mark.parametrize(
    "change",
    [
        "torch.__version__ = '2.1.0'",
        f"torch.__version__ = '{RELEASE}.dev20260101+cu130'",
        f"torch.__version__ = '{RELEASE}a0+1a2b3c4.nv26.01'",
        f"torch.__version__ = '{RELEASE}+vendor'",
        "torch.version.git_version = 40 * 'a'",
        "torch.version.debug = True",
        "torch.compiled_with_cxx11_abi = lambda: False",
    ],
)
def test_another_torch_is_refused_before_anything_is_loaded(change):
    done = python("-c", f"{SHOW_MAPS}import torch; {change}; import torchblame")
    assert "libtorch_cpu.so" in done.stdout and ours_in(done.stdout) == set()
    assert done.stderr.splitlines()[-1].startswith("ImportError: torchblame was built for torch")


@pytest.mark.parametrize("name", ["detect_anomaly", "debug"])
def test_it_is_refused_whichever_is_imported_first(name):
    program = f"import torchblame, torch; torch.__version__ = '2.1.0'; torchblame.{name}"
    done = python("-c", SHOW_MAPS + program)
    assert ours_in(done.stdout) == set() and "ImportError: torchblame was built" in done.stderr


@is_official
@pytest.mark.parametrize("device", ["cu130", "rocm7.1"])
def test_builds_of_one_release_for_other_devices_share_a_binary(device):
    program = f"import torch; torch.__version__ = '{RELEASE}+{device}'; import torchblame"
    done = python("-c", SHOW_MAPS + program)
    folders = {path.split("/")[1] for path in ours_in(done.stdout) if "/" in path}
    assert done.returncode == 0 and folders == {_binary_choice.build_name()}


@pytest.fixture
def other_binaries(tmp_path):
    """A copy of the package, with broken binaries for two more builds of torch."""
    shutil.copytree(PACKAGE, tmp_path / "torchblame")
    for name in ("2.0.0+official-aaaaaaaaaaaa", "9.0.0+official-bbbbbbbbbbbb"):
        folder = tmp_path / "torchblame/_binaries" / name
        folder.mkdir()
        for library in ("libtorchblame.so", "_C.so"):
            (folder / library).write_text("This cannot be loaded.")
    return tmp_path


def test_only_the_binary_that_fits_is_loaded(other_binaries):
    done = python("-m", "torchblame", ROOT / "examples/overflow.py", cwd=other_binaries)
    assert "from an overflow in exp" in done.stderr


def test_the_error_names_a_command_that_has_all_it_needs(tmp_path):
    done = python("-c", "import torch; torch.__version__ = '2.1.0'; import torchblame")
    *install, setting, source = shlex.split(done.stderr.rpartition("minutes: ")[2])
    assert sys.executable in install and "--no-deps" in install
    assert setting.endswith(f"={Path(torch.__file__).parent}")
    with tarfile.open(source) as archive:
        archive.extractall(tmp_path, filter="data")
    # This fails if a file that the build names is missing.
    define = "-D" + setting.partition("cmake.define.")[2]
    configure = ["cmake", "-B", "build", define, f"-DPython_EXECUTABLE={sys.executable}"]
    subprocess.run(configure, cwd=tmp_path / "torchblame", check=True)
    assert (tmp_path / "torchblame/tools/build_backend.py").exists()


def test_the_command_line_shows_that_error_once(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text(
        "class version: git_version, debug = 'abc', False\n"
        "__version__, compiled_with_cxx11_abi = '2.99.0', lambda: True"
    )
    (tmp_path / "train.py").write_text("import torch")
    done = python("-m", "torchblame", "train.py", cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.count("but this is torch 2.99.0 (abc)") == 1


def fake_torch(folder, version, commit, debug=False):
    folder.mkdir()
    fields = f"__version__ = {version!r}\ndebug = {debug}\ngit_version = {commit!r}\n"
    (folder / "version.py").write_text("__all__ = ['__version__', 'git_version']\n" + fields)
    return folder


def find_package(tmp_path, package, torch_folder):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.24)\nproject(user LANGUAGES NONE)\n"
        "find_package(torchblame REQUIRED)\n"
        "get_target_property(library torchblame::torchblame IMPORTED_LOCATION)\n"
        'message("${library}")'
    )
    defines = [f"-DCMAKE_PREFIX_PATH={package}", f"-DTORCHBLAME_TORCH_DIR={torch_folder}"]
    command = ["cmake", "-S", tmp_path, "-B", tmp_path / "build", *defines]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("version", "commit", "debug"),
    [
        ("2.12.1+cu126", 40 * "a", False),
        ("2.12.1+rocm7.1", 40 * "b", True),
        ("2.12.1", "Unknown", False),
        ("2.16.0a0+git1a2b3c4_x/y", 40 * "c", False),
    ],
)
def test_cmake_picks_what_python_picks(other_binaries, monkeypatch, version, commit, debug):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch.version, "git_version", commit)
    monkeypatch.setattr(torch.version, "debug", debug)
    package = other_binaries / "torchblame"
    library = package / "_binaries" / _binary_choice.build_name() / "libtorchblame.so"
    library.parent.mkdir()
    library.touch()
    folder = fake_torch(other_binaries / "fake", version, commit, debug)
    assert find_package(other_binaries, package, folder).stderr.strip() == str(library)


def test_cmake_refuses_another_torch_and_names_the_command(tmp_path):
    done = find_package(tmp_path, PACKAGE, fake_torch(tmp_path / "fake", "2.99.0+cpu", "abc"))
    text = " ".join(done.stderr.split())
    assert done.returncode == 1 and "no binary for torch 2.99.0+cpu" in text
    assert str(PACKAGE / "source.tar.gz") in text
