import logging
import os
import runpy
import shutil
from functools import cache
from logging.handlers import BufferingHandler
from pathlib import Path
from traceback import extract_tb, format_exception

import pytest
import torch
from hypothesis import settings
from reference import Reference
from scripted import Scripted
from tiny import save_tiny

import specdec
from specdec.cli.main import main
from specdec.engine.scheduler import Scheduler
from specdec.errors import SpecDecError, is_out_of_memory

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

if not torch.cuda.is_available():  # Triton reads this when anything first imports it
    os.environ["TRITON_INTERPRET"] = "1"

STARTUP = Path(__file__).with_name("startup")
runpy.run_path(STARTUP / "sitecustomize.py")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(STARTUP)]))


def pytest_addoption(parser):
    parser.addoption(
        "--corpora",
        type=Path,
        help="for full-size tests: holds wmt/, cnndm/, multi30k/ and scored/",
    )


@pytest.fixture(autouse=True, scope="session")
def empty_home(tmp_path_factory):
    """Fixtures that outlast a test must not find the user's drafters either."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPECDEC_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The folder of the user's drafters, for a test that puts some there."""
    monkeypatch.setenv("SPECDEC_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "drafters"


@pytest.fixture(autouse=True)
def same_threads():
    """A test that sets PyTorch's thread count must not slow down the tests after it."""
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def no_pass_fails_unseen(monkeypatch):
    """The scheduler retries a failed pass request by request, which would hide a batch's bug."""
    bugs, recover = [], Scheduler.recover

    def watched(scheduler, batch, error):
        is_planted = (
            Path(__file__).parent in Path(extract_tb(error.__traceback__)[-1].filename).parents
        )
        if not (
            is_planted or is_out_of_memory(error) or isinstance(error, SpecDecError | ValueError)
        ):
            bugs.append("".join(format_exception(error)))
        recover(scheduler, batch, error)

    monkeypatch.setattr(Scheduler, "recover", watched)
    yield
    assert not bugs, bugs[0]


@pytest.fixture
def nothing_given_up():
    """Decoding goes on without a faulty kernel or graph, which would hide the fault."""
    # Unlike caplog's handler, this is in place while fairseq has the root logger.
    logger, handler = logging.getLogger("specdec"), BufferingHandler(capacity=10**9)
    logger.addHandler(handler)
    yield
    logger.removeHandler(handler)
    messages = [record.getMessage() for record in handler.buffer]
    assert not [message for message in messages if "going on without" in message]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny checkpoint, by its name in `tiny.RECIPES`."""

    @cache
    def folder(name, seed=0, **overrides):
        return save_tiny(name, tmp_path_factory.mktemp(name), seed, **overrides)

    return folder


@pytest.fixture
def first_lines(request):
    corpora = request.config.getoption("--corpora") or pytest.skip("needs --corpora")
    return lambda name, count: (corpora / name).read_text(encoding="utf-8").split("\n")[:count]


@pytest.fixture(scope="session")
def captions_bin(tmp_path_factory):
    """The sample captions as every split of a data-bin, with the shipped dictionaries."""
    from fairseq_tools import binarize_captions

    return binarize_captions(tmp_path_factory.mktemp("captions"))


@pytest.fixture
def command(capfd):
    """Runs `specdec` in this process, and gives its exit code, stdout and stderr."""

    def run(*arguments):
        capfd.readouterr()
        code = main(list(map(str, arguments)))
        return code, *capfd.readouterr()

    return run


@pytest.fixture(params=["c", "pytorch"])
def either_kernels(request, monkeypatch):
    """Models that the test loads run on the C code, and then without it."""
    if request.param == "pytorch":
        monkeypatch.setenv("SPECDEC_NATIVE", "0")


@pytest.fixture
def own_bart(tiny, tmp_path):
    """A tiny BART that the test may change."""
    return Path(shutil.copytree(tiny("bart"), tmp_path / "model"))


@pytest.fixture(scope="session")
def reference(tiny):
    return cache(lambda name: Reference(tiny(name)))


@pytest.fixture(scope="session")
def scripted(tiny):
    """A generator for a tiny model whose drafts come from `guess`."""

    @cache
    def loaded(name):
        drafter = Scripted()
        return drafter, specdec.load(tiny(name), drafter=drafter, device="cpu")

    def generator(guess, name="bart"):
        drafter, generator = loaded(name)
        drafter.guess = guess
        # A new engine, as what the last one learned of its drafts would leak between tests.
        return generator.with_drafter(generator.drafter)

    return generator


@pytest.fixture(scope="session")
def bart(tiny):
    return specdec.load(tiny("bart"), device="cpu")
