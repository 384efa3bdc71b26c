"""On a real Ray of two nodes."""

import json
import shutil
import sys

import pytest
from clusters import island, ray_cluster
from gated import summaries
from helpers import RECIPE, RIFFLE, cli, hub_tokenizer, snapshot, without_locks, write_bytes

import riffle

pytestmark = pytest.mark.xdist_group("ray")

ON_GPUS = """
from riffle.engine.executors.base import Task, Work
from riffle.engine.executors.ray import RayExecutor, cluster_has_gpus
from riffle.engine.machine import Needs
from riffle.engine.options import Options
class Where:
    def __reduce__(self):
        return eval, ("lambda advance: (__import__('os').getpid(), __import__('os').environ['CUDA_VISIBLE_DEVICES'])",)
assert cluster_has_gpus()
results = list(RayExecutor(Options()).map(Work("", [Task("", 1, Where())] * 4, Needs(threads=4, gpus=tuple))))
assert len(set(results)) == 1 and results[0][1] == "0", results
"""

IMPATIENT = """
import sys
from riffle.cli.main import main
from riffle.engine.executors import ray
ray._SECONDS_FOR_HEAD = 0.5
sys.exit(main())
"""


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster() as pair:
        yield pair


@pytest.mark.parametrize("locks", ["fail", "ignore"])
def test_ray_gives_the_same_bytes_and_names_a_bad_line(cluster, corpus, tmp_path, locks):
    command = *without_locks(locks), *RIFFLE, "shuffle", "in", "out", "--executor", "ray"
    write_bytes(corpus / "z.jsonl", b"nope")
    assert "in/z.jsonl, line 1" in cluster[0].run(*command, cwd=tmp_path, status=1).stderr
    (corpus / "z.jsonl").unlink()
    assert json.loads(cluster[0].run(*command, "--json", cwd=tmp_path).stdout)["units_reused"] == 3
    riffle.shuffle(corpus, tmp_path / "local")
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "local")


def test_a_build_gives_the_same_bytes(cluster, corpus, tmp_path):
    (tmp_path / "r.toml").write_text(RECIPE)
    cluster[0].run(*RIFFLE, "build", "r.toml", "out", "--executor", "ray", cwd=tmp_path)
    cli("build", "r.toml", "local", cwd=tmp_path)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "local")


def test_the_optional_steps_give_the_same_bytes(cluster, corpus, tmp_path):
    options = ["--dedup", "--calibrate", "--repeat", "Low=2", "--holdout", "0.1", "--tokenize", "datatrove"]
    options += ["--tokenizer", hub_tokenizer("openai-community/gpt2")]
    cluster[0].run(*RIFFLE, "run", corpus, tmp_path / "out", *options, "--executor", "ray")
    on_ray = snapshot(tmp_path / "out")
    shutil.rmtree(tmp_path / "out")
    cli("run", corpus, tmp_path / "out", *options)
    assert on_ray == snapshot(tmp_path / "out") and any(name.endswith(".ds") for name in on_ray)


def test_work_for_gpus_gets_one_and_keeps_its_worker(cluster):
    cluster[0].run(sys.executable, "-c", ON_GPUS)


def test_the_units_of_a_killed_node_are_run_again(cluster, job, out):
    place, kill_node = cluster
    job.hold()
    process = place.start(*job.command(out, "--executor", "ray", "--workers", 2))
    job.wait_for_workers(2)
    kill_node()
    job.release()
    assert summaries([process])[0]["units_run"] == job.units
    job.check(out)
    assert len(job.calls()) <= 4


def test_without_a_cluster_the_remedy_is_given(cluster, corpus, out):
    with island() as place:
        place.variables = cluster[0].variables | {"RAY_ADDRESS": "", "RAY_TMPDIR": str(place.folder)}
        assert "ray start" in place.run(*RIFFLE, "shuffle", corpus, out, "--executor", "ray", status=2).stderr


def test_an_address_where_nothing_listens_is_refused(cluster, corpus, out):
    command = sys.executable, "-c", IMPATIENT, "shuffle", corpus, out, "--executor", "ray"
    assert "127.0.0.1:9" in cluster[0].run(*command, env={"RAY_ADDRESS": "127.0.0.1:9"}, status=2).stderr
