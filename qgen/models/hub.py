"""Opens a model by its path, or by its name on the Hugging Face hub, whose library keeps the downloads."""

import glob
import os
import re
from importlib.util import find_spec
from pathlib import Path

from qgen.codegen.errors import Error, MissingExtra
from qgen.gguf.file import PART_NAME, GgufFile, read_gguf

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>[\w.-]+)|/(?P<file>.+\.(?i:gguf)))", re.ASCII)
_COMPANIONS = re.compile("mmproj|imatrix", re.IGNORECASE)  # the GGUF files beside a model that are no model


def open_model(name: str | os.PathLike[str]) -> GgufFile:
    """Only a `str` can be a name on the hub, and only if it leads nowhere on this machine."""
    match = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    if not match or os.path.lexists(match["repo"] if match["file"] else name):
        return read_gguf(name)
    if not find_spec("huggingface_hub"):
        raise MissingExtra(f"{name} is no file here, and to fetch it from the hub, install qgen with the extra [torch]")
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    try:
        path = _downloaded(match["repo"], match["tag"], match["file"])
    except (OSError, HFValidationError, httpx.HTTPError) as error:
        raise Error(f"{name} is no file here, and it could not be fetched from the hub: {error}") from error
    return read_gguf(path)


def _downloaded(repo: str, tag: str | None, file: str | None) -> Path:
    from huggingface_hub import snapshot_download

    models = _models_among(_files_of(repo))
    # A repository may have a model both whole and split. The one with the fewest parts comes last, and so is kept.
    matching = {_unsplit(parts[0]): parts for parts in models if (_has_tag(parts[0], tag) if tag else file in parts)}
    if len(matching) != 1:
        found = "\n  ".join(sorted(parts[0] for parts in matching.values() or models))
        advice = f"name one of these as {repo}/FILE:\n  {found}" if found else "it has no GGUF file at all"
        raise Error(f"on the hub, {repo} has {len(matching) or 'no'} files that match {tag or file}; {advice}")
    (parts,) = matching.values()
    return Path(str(snapshot_download(repo, allow_patterns=[*map(glob.escape, parts)])), parts[0])


def _files_of(repo: str) -> list[str]:
    """Without a connection, those that the repository had at the last download."""
    from huggingface_hub import HfApi, get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    try:
        return HfApi().list_repo_files(repo)
    except (OSError, httpx.HTTPError) as error:
        try:
            return [file.path for file in get_cached_repo_tree(repo)]
        except CachedRepoTreeNotFoundError:
            raise error from None


def _models_among(paths: list[str]) -> list[list[str]]:
    """The parts of each, with the models of most parts first."""
    models: dict[tuple[str, str], list[str]] = {}
    for path in sorted(path for path in paths if path.lower().endswith(".gguf")):
        models.setdefault((_unsplit(path), path.rpartition("-of-")[2]), []).append(path)
    return sorted(models.values(), key=len, reverse=True)


def _unsplit(path: str) -> str:
    return "".join(part.groups()) if (part := PART_NAME.fullmatch(path)) else path


def _has_tag(path: str, tag: str) -> bool:
    name = _unsplit(path).rpartition("/")[2]
    return bool(re.search(rf"(^|[-._]){re.escape(tag)}\.gguf$", name, re.IGNORECASE)) and not _COMPANIONS.search(name)
