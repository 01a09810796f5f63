import json
import re
import shlex
from importlib.metadata import version
from pathlib import Path

import pytest
import ray
from ray.autoscaler._private.util import prepare_config, validate_config
from ruamel.yaml import YAML

from scarabs.core.job_file import load_job
from tests.helpers import ROOT


def load(path):
    return YAML(typ="safe").load(path)


@pytest.mark.parametrize("path", sorted(ROOT.glob("clusters/*.yaml")), ids=lambda path: path.name)
def test_a_launcher_file_fits_rays_schema_and_keeps_the_dashboard_private(path):
    config = prepare_config(load(path))
    validate_config(config)
    # Ray's own check lets any provider key pass.
    schema = json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text())
    assert set(load(path)["provider"]) <= set(schema["properties"]["provider"]["properties"])
    start = config["head_start_ray_commands"][-1]
    assert re.findall(r"--dashboard-host=(\S+)", start) == ["127.0.0.1"]
    assert start.startswith("cd ~/scarabs ")
    assert re.search(r" SCARABS_OUTPUT_ROOT=(s3://|gs://)?YOUR_\S+ PATH=\S+ ray start ", start)
    assert config["auth_mode"] == "token"
    assert "0.0.0.0" not in path.read_text()


def test_an_aws_head_may_start_workers_with_their_role():
    statements = json.loads((ROOT / "clusters/aws-head-policy.json").read_text())["Statement"]
    allowed = re.findall(r"\w+:\w+", str([statement["Action"] for statement in statements]))
    assert {"ec2:RunInstances", "ec2:TerminateInstances", "ec2:CreateTags", "iam:PassRole"} <= set(allowed)
    for path in ROOT.glob("clusters/aws-*.yaml"):
        types = load(path)["available_node_types"]
        profiles = {name: kind["node_config"]["IamInstanceProfile"]["Name"] for name, kind in types.items()}
        assert (profiles.pop("head"), set(profiles.values())) == ("YOUR_HEAD_PROFILE", {"YOUR_WORKER_PROFILE"})


def test_the_rayjob_runs_a_valid_job_on_a_private_cluster_of_this_ray():
    spec = load(ROOT / "clusters/kuberay/rayjob.yaml")["spec"]
    cluster, (_, script, *overrides) = spec["rayClusterSpec"], shlex.split(spec["entrypoint"])
    assert (ROOT / script).exists()
    assert load_job({"task": "ctr"}, overrides).cluster.workers == cluster["workerGroupSpecs"][0]["replicas"]
    assert (cluster["rayVersion"], cluster["authOptions"]["mode"]) == (version("ray"), "token")
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    copied = re.findall(r"(?m)^COPY (.*) \S+$", (ROOT / "clusters/kuberay/Dockerfile").read_text())
    assert [name for name in " ".join(copied).split() if not (ROOT / name).exists()] == []
