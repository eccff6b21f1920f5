import os
import shutil
import subprocess
import sys
import zipfile

from tiny import DATA, SENTENCES

import specdec


def test_the_wheel_works_outside_the_checkout(tiny, tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(DATA.parent, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, source], check=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if name.endswith((".py", ".pth"))}
    packages = [source / "specdec", source / "fairseq_plugins"]
    modules = {str(p.relative_to(source)) for each in packages for p in each.rglob("*.py")}
    assert packed == modules | {"specdec_fairseq_compat.py", "specdec_fairseq_compat.pth"}

    subprocess.run([*pip, "install", "--no-deps", "--target", target, wheel], check=True)
    done = subprocess.run(
        [target / "bin" / "specdec", "generate", tiny("t5"), "--max-new-tokens", "5"],
        input=SENTENCES[0],
        capture_output=True,
        text=True,
        check=True,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(target)},
    )
    [expected] = specdec.load(tiny("t5")).generate(SENTENCES[:1], max_new_tokens=5)
    assert done.stdout == expected.text + "\n"

    # Without site-packages there is no fairseq, and the advice must name where specdec came from.
    bare = subprocess.run(
        [sys.executable, "-S", "-c", "import fairseq_plugins"],
        capture_output=True,
        text=True,
        cwd=target,
    )
    assert (bare.returncode, bare.stderr.count("\n")) == (2, 1)
    assert (
        f"pip install 'pip<24.1' && pip install 'specdec[fairseq] @ {wheel.as_uri()}'"
        in bare.stderr
    )
