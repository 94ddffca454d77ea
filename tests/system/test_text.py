import gzip

import pytest

from rl_core import BadInput
from rl_core.system.text import read_text

TEXT = "question,answer\nCafé 二 😀?,1\n"


@pytest.mark.parametrize(("name", "pack"), [("file", bytes), ("file.gz", gzip.compress)])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_unicode_encoding_opens(tmp_path, encoding, mark, name, pack):
    (tmp_path / name).write_bytes(pack((mark + TEXT).encode(encoding)))
    assert read_text(tmp_path / name) == TEXT


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "gbk"])
def test_another_encoding_is_refused_with_advice(tmp_path, encoding):
    (tmp_path / "file").write_bytes("question,answer\nCafé?,1\n".encode(encoding))
    with pytest.raises(BadInput, match=r"line 1 or later: not UTF-8 .* Save the file as UTF-8"):
        read_text(tmp_path / "file")


def test_a_gzipped_file_of_another_name_is_refused_with_advice(tmp_path):
    (tmp_path / "file").write_bytes(gzip.compress(TEXT.encode()))
    with pytest.raises(BadInput, match=r"end its name in \.gz"):
        read_text(tmp_path / "file")
