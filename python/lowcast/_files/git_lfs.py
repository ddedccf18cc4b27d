"""The short text that a clone without Git LFS has in place of each large file."""

SIGNATURE = b"version https://git-lfs"


def refuse_pointer(start: bytes, prefix: str = "") -> None:
    """Raise if these first bytes of a file are those of a pointer."""
    if start.startswith(SIGNATURE):
        raise ValueError(f"{prefix}this is a Git LFS pointer, not the data; run `git lfs pull`")
