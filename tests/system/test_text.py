import gzip

import pytest

from rl_core import BadInput
from rl_core.system.text import read_text

TEXT = "question,answer\nCafé 二 😀?,1\n"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_unicode_encoding_opens(tmp_path, encoding, mark, pack):
    (tmp_path / "file").write_bytes(pack((mark + TEXT).encode(encoding)))
    assert read_text(tmp_path / "file") == TEXT


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "gbk"])
def test_another_encoding_is_refused_at_its_first_line_that_differs(tmp_path, encoding):
    (tmp_path / "file").write_bytes("question,answer\nCafé?,1\n".encode(encoding))
    with pytest.raises(BadInput, match=r"line 2: not UTF-8 .* Save the file as UTF-8"):
        read_text(tmp_path / "file")
