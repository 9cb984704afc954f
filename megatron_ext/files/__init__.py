"""Write output so that it appears complete or not at all, and replaces only what dirgeo wrote."""

from .output import (
    CANNOT_WRITE,
    MODEL,
    FolderKind,
    check_disk,
    check_output_file,
    check_output_folder,
    check_writable,
    refuse_existing,
    sole_writer,
    staged,
    staged_file,
    staged_files,
    written_in_place,
)
from .ownership import amending
