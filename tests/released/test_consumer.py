import subprocess
from pathlib import Path

import torchblame
from support import mark_at


def test_a_cpp_project_builds_against_the_installed_package(tmp_path):
    project = Path(__file__).with_name("consumer")
    prefix = f"-DCMAKE_PREFIX_PATH={Path(torchblame.__file__).parent}"
    subprocess.run(["cmake", "-S", project, "-B", tmp_path, prefix], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    done = subprocess.run([tmp_path / "train"], capture_output=True, text=True)
    file, line = done.stdout.splitlines()
    assert mark_at({"file": file, "line": int(line)}) == "blame", done.stderr
    assert (
        "the gradient of weight is NaN, from the gradient of sqrt at zero (step 3)" in done.stderr
    )
    assert "libpython" not in subprocess.check_output(["ldd", tmp_path / "train"], text=True)
