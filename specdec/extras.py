"""The pip command for an optional dependency, given how this copy of specdec was installed."""

import json
import shlex
from importlib.metadata import PackageNotFoundError, distribution
from urllib.parse import urlparse
from urllib.request import url2pathname

from specdec.errors import SpecDecError


def install_command(extra: str) -> str:
    try:
        origin = json.loads(distribution("specdec").read_text("direct_url.json") or "{}")
    except PackageNotFoundError:
        origin = {}
    if not (url := origin.get("url")):
        return f"pip install '.[{extra}]' in a clone of specdec"
    if repository := origin.get("vcs_info"):
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
    if origin.get("dir_info", {}).get("editable"):
        folder = url2pathname(urlparse(url).path)
        return f"pip install -e {shlex.quote(f'{folder}[{extra}]')}"
    return f"pip install {shlex.quote(f'specdec[{extra}] @ {url}')}"


def missing_fairseq() -> SpecDecError:
    # Newer pips reject the metadata of omegaconf 2.0, which fairseq needs.
    return SpecDecError(
        f"this needs the fairseq extra: pip install 'pip<24.1' && {install_command('fairseq')}"
    )
