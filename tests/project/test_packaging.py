import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import version

import pytest
from tiny import DATA

from specdec.drafters.library import shipped_drafters


def test_what_ships_is_small():
    def megabytes(folder):
        return sum(path.stat().st_size for path in folder.rglob("*")) / 1e6

    assert {
        "t5-small.en-de",
        "t5-base.en-de",
        "bart-large-cnn.summary",
    } <= shipped_drafters().keys()
    assert max(map(megabytes, shipped_drafters().values())) < 12
    assert megabytes(DATA.parent / "checkpoints") < 55


def copy_of_the_source(folder):
    built = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so", "_boundary.py")
    return shutil.copytree(DATA.parent, folder, ignore=built)


def test_the_wheel_works_outside_the_checkout(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    copy_of_the_source(source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    # Optimising every build would take most of this test's time.
    (compiler := tmp_path / "cc").write_text('#!/bin/sh\nexec cc "$@" -Og\n')
    compiler.chmod(0o755)
    build = [*pip, "wheel", "--no-deps", "-w", tmp_path, source]
    subprocess.run(build, check=True, env=os.environ | {"CC": str(compiler)})
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if name.endswith((".py", ".pth"))}
        others = " ".join(archive.namelist())
        drafters = {name for name in archive.namelist() if name.endswith(".safetensors")}
    assert drafters == {
        f"specdec/checkpoints/{name}/model.safetensors" for name in shipped_drafters()
    }
    assert "bench/template.html" in others
    assert "server/static/page.js" in others
    assert "kernels/_avx2." in others or platform.machine() != "x86_64"
    packages = [source / "specdec", source / "fairseq_plugins"]
    modules = {str(p.relative_to(source)) for each in packages for p in each.rglob("*.py")}
    modules.add("specdec/kernels/_boundary.py")
    assert packed == modules | {"specdec_fairseq_compat.py", "specdec_fairseq_compat.pth"}

    subprocess.run([*pip, "install", "--no-deps", "--target", target, wheel], check=True)
    done = subprocess.run(
        [
            target / "bin" / "specdec",
            "generate",
            "google-t5/t5-small",
            "--drafter",
            "t5-small.en-de",
        ],
        input="translate English to German: The house is wonderful.",
        capture_output=True,
        text=True,
        check=True,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(target)},
    )
    assert done.stdout == "Das Haus ist wunderbar.\n"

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


TRANSLATES_WITH_PYTORCH = """
import sys, specdec
assert specdec.__file__.startswith(sys.argv[1])
generator = specdec.load(sys.argv[2], drafter="copy", device="cpu")
assert generator.generate(["A dog runs."])[0].text and not generator._engine.model.native
print("parsed" if "specdec.kernels.header" in sys.modules else "built")
"""


def bindings_of_a_run_in(folder):
    verifier = DATA.parent / "checkpoints/multi30k.en-de/verifier.pt"
    command = [sys.executable, "-c", TRANSLATES_WITH_PYTORCH, folder, verifier]
    return subprocess.check_output(command, cwd=folder, text=True).strip()


def test_the_sdist_installs_and_runs_without_a_compiler(tmp_path):
    source, target = copy_of_the_source(tmp_path / "source"), tmp_path / "installed"
    shutil.rmtree(source / "checkpoints")  # compressing them would take most of this test's time
    assert bindings_of_a_run_in(source) == "parsed"

    make_sdist = "import setuptools.build_meta as backend; backend.build_sdist('..')"
    subprocess.run([sys.executable, "-c", make_sdist], cwd=source, check=True)
    [sdist] = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    assert packed >= {str(path.relative_to(source)) for path in source.glob("specdec/**/*.[ch]")}
    install = [sys.executable, "-m", "pip", "-q", "install", "--no-deps", "--target", target, sdist]
    subprocess.run(install, check=True, env=os.environ | {"CC": "false"})
    assert bindings_of_a_run_in(target) == "built"


def test_a_tree_that_is_not_installed_runs():
    script = """
import runpy
from importlib import metadata
found = metadata.Distribution.from_name
metadata.Distribution.from_name = lambda name: found("absent" if name == "specdec" else name)
runpy.run_module("specdec", run_name="__main__")
"""
    done = subprocess.run(
        [sys.executable, "-c", script, "--version"], capture_output=True, text=True
    )
    assert done.stdout == f"specdec {version('specdec')}\n", done.stderr


ON_A_MAC = """
import _osx_support, os, platform, runpy, sys, sysconfig
import urllib.request  # on a Mac, it imports a module that Linux lacks
# As python.org's installer has them.
cc, both = os.environ["COMPILER"], "-arch arm64 -arch x86_64"
sysconfig.get_config_vars().update(CC=cc, CFLAGS=both, LDSHARED=f"{cc} -bundle {both}")
_osx_support._get_system_version = lambda: "26.0"
sysconfig.get_platform = lambda: "macosx-10.9-universal2"
sys.platform, platform.machine = "darwin", lambda: os.environ["MACHINE"]
runpy.run_path("setup.py", run_name="__main__")
"""


@pytest.mark.parametrize(("machine", "builds"), [("arm64", 1), ("x86_64", 5)])
def test_a_universal2_python_builds_the_kernels_for_its_own_mac(machine, builds, tmp_path):
    (compiler := tmp_path / "cc").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/commands\n')
    compiler.chmod(0o755)
    subprocess.run(
        [sys.executable, "-c", ON_A_MAC, "build_ext", "-b", tmp_path, "-t", tmp_path],
        check=True,
        cwd=DATA.parent,
        env={"PATH": os.defpath, "COMPILER": str(compiler), "MACHINE": machine},
    )
    commands = (tmp_path / "commands").read_text().splitlines()
    # Each build is compiled, and then linked.
    assert [re.findall(r"-arch (\S+)", each) for each in commands] == [[machine]] * 2 * builds
