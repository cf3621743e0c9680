"""A node compares the project with a sweep's snapshot once, and again only when a file has been touched."""

import os
import sys
import tarfile

import pytest

from rankwise.code import comparison_cache, restore


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has fork servers")
def test_the_project_is_read_again_only_after_a_change(tmp_path, monkeypatch, request):
    root, archive = tmp_path / "project", tmp_path / "code.tar"
    root.mkdir()
    (root / "train.py").write_text("one")
    os.utime(root / "train.py", (1, 1))
    with tarfile.open(archive, "w") as tar:
        tar.add(root / "train.py", "train.py")
    comparisons, compare = [], restore.is_unchanged
    monkeypatch.setattr(restore, "is_unchanged", lambda *arguments: comparisons.append(1) or compare(*arguments))
    monkeypatch.setattr(comparison_cache, "SETTLED_S", -1)
    comparison_cache.open_memory()
    request.addfinalizer(comparison_cache.close_memory)

    assert all(comparison_cache.is_unchanged(archive, root, set()) for _ in range(3))
    assert len(comparisons) == 1
    (root / "train.py").write_text("two")
    assert not comparison_cache.is_unchanged(archive, root, set())
