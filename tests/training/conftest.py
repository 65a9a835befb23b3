import shutil

import pytest

from tests.training.fake_trainer import train_fake


@pytest.fixture(scope="session")
def finished_fake_run(tmp_path_factory):
    """A run of 80 steps with best-40, snapshot-30, snapshot-60, full-40 and full-80."""
    workdir = tmp_path_factory.mktemp("fake") / "run"
    return train_fake(workdir, eval_every=20, checkpoint_every=40, snapshot_every=30)


@pytest.fixture
def fake_run(finished_fake_run, tmp_path):
    """A copy of `finished_fake_run` that a test may change."""
    return shutil.copytree(finished_fake_run, tmp_path / "run")
