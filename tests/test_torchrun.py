import json

import numpy as np

from tests.helpers import assert_same_weights, job, losses, train, write_job
from tests.processes import torchrun


def test_a_run_changes_launcher_and_worker_count_midway(files, tmp_path):
    train(tmp_path / "run", files, max_steps=8, log_every=1)
    path = write_job(tmp_path / "job.json", job(tmp_path / "run", files, workers=None, max_steps=22, log_every=1))
    program = tmp_path / "program.py"
    program.write_text(
        "import os, sys, scarabs\nsteps = scarabs.train(sys.argv[1]).steps\n"
        "os.write(1, f'{steps} {\"ray\" in sys.modules}\\n'.encode())"
    )
    done = torchrun(3, program, path)
    assert (done.stdout, done.stderr.count("on 3 workers")) == ("22 False\n" * 3, 1), done.stderr
    assert train(tmp_path / "run", files, max_steps=30, log_every=1).resumed_from_step == 22
    train(tmp_path / "alone", files, max_steps=30, log_every=1)
    np.testing.assert_allclose(losses(tmp_path / "run"), losses(tmp_path / "alone"), rtol=0, atol=1e-4)


def test_three_workers_resume_bit_for_bit(files, tmp_path):
    """With more than two, the order of a sum over the workers matters.

    The 14th batch has four rows, and for the second worker's single one batch norm reads its running statistics.
    """
    config, users = {"dropout": 0.2, "batch_norm": True}, {"user_features": ["item_history"]}
    cases = {"deepfm": ("ctr", files), "recdcl": ("retrieval", files | users)}
    keys = {"config": config | {"hidden_units": [8, 4]}, "workers": None, "batch_size": 177, "eval_every": 50}
    jobs = [
        job(tmp_path / model / name, data, model, task=task, max_steps=steps, save_every=50, **keys)
        for model, (task, data) in cases.items()
        for name, steps in [("a", 10), ("a", 25), ("b", 25)]
    ]
    (tmp_path / "program.py").write_text(
        "import json, sys, scarabs\nfor job in json.loads(sys.argv[1]): scarabs.train(job)"
    )
    done = torchrun(3, tmp_path / "program.py", json.dumps(jobs))
    assert done.stderr.count("Continuing from step 10") == 2, done.stderr
    for model in cases:
        assert_same_weights(tmp_path / model / "a", tmp_path / model / "b")


def test_bad_input_ends_every_process(files, tmp_path):
    path = write_job(tmp_path / "job.json", job(tmp_path / "run", files | {"labels": ["absent"]}, workers=None))
    done = torchrun(2, "-m", "scarabs", "train", path)
    assert done.returncode != 0
    assert "has no column 'absent'" in done.stderr
