"""Reads the text files that users give."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qgen.codegen.errors import Error


def decoded(path: Path, most_characters: int = -1) -> str:
    """Raises OSError, or ValueError with the cause."""
    refusal = ValueError("it is not UTF-8 text; if it is in UTF-16 or another encoding, save it as UTF-8")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(most_characters)
    except UnicodeDecodeError:
        raise refusal from None
    if "\0" in text:
        raise refusal
    return text


def read_text(path: Path) -> str:
    with naming(path):
        return decoded(path)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turns a failure to read the file into a refusal that names it."""
    try:
        yield
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise Error(f"cannot read {path}: {error}") from None
