"""Tells a .pt2 file by its table of contents, with neither PyTorch nor pickle."""

import zipfile
from typing import BinaryIO

BEFORE_2_8 = "serialized_exported_program.json"


def is_pt2(file: BinaryIO) -> bool:
    """Checkpoints and TorchScript are zip archives too."""
    if file.read(4) != b"PK\x03\x04":
        return False
    try:
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        return False
    return BEFORE_2_8 in names or any(name.partition("/")[2] == "archive_format" for name in names)
