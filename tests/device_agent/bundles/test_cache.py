import os

from device_agent.bundles import cache
from device_agent.bundles.cache import BundleCache
from lowtide_core.bundles.archive import Bundle


def add(bundles, content, used_at):
    archive, digest = Bundle({"a.py": content}).pack()
    bundles.put(digest, archive)
    os.utime(bundles.folder / digest.hex(), (used_at, used_at))
    return digest


def test_a_cached_bundle_that_was_changed_is_not_used(tmp_path):
    bundles = BundleCache(tmp_path)
    digest = add(bundles, b"x = 1", 1)
    assert bundles.get(digest).files == {"a.py": b"x = 1"}
    (tmp_path / digest.hex()).write_bytes(Bundle({"a.py": b"x = 2"}).pack()[0])
    assert bundles.get(digest) is None


def test_the_bundles_that_were_used_longest_ago_make_way(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BUNDLES", 3)
    bundles = BundleCache(tmp_path)
    first, _, third = (add(bundles, b"%d" % n, n) for n in (1, 2, 3))
    bundles.get(first)
    fourth = add(bundles, b"4", 4)
    assert {path.name for path in tmp_path.iterdir()} == {first.hex(), third.hex(), fourth.hex()}
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    last = add(bundles, b"5", 5)
    assert [path.name for path in tmp_path.iterdir()] == [last.hex()]
