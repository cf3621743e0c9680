"""The keys of Hydra's submitit launcher, as the Hydra launcher plugin translates them."""

import dataclasses

import pytest
from hydra_plugins.hydra_submitit_launcher.config import LocalQueueConf, SlurmQueueConf

from hydra_plugins.rankwise_launcher._keys import explained, translate
from hydra_plugins.rankwise_launcher._schemas import LocalConf, SlurmConf
from rankwise.config.arguments import search_path
from rankwise.config.compose import Composer
from rankwise.config.overrides import Override
from rankwise.errors import Refused


def on_slurm(**keys):
    return translate(dataclasses.asdict(SlurmConf(**keys)), "slurm")


@pytest.mark.parametrize("theirs, ours", [(SlurmQueueConf, SlurmConf), (LocalQueueConf, LocalConf)])
def test_every_key_of_submitit_is_taken(theirs, ours):
    assert vars(theirs()).keys() <= vars(ours()).keys()


@pytest.mark.parametrize(
    "keys, expected",
    [
        ({"timeout_min": 5, "signal_delay_s": 0}, {"cluster.time_min": 5, "cluster.warning_s": 1}),
        ({"qos": "high", "mem_per_cpu": "1G"}, {"cluster.sbatch.qos": "high", "cluster.sbatch.mem-per-cpu": "1G"}),
        ({"gpus_per_task": 2, "tasks_per_node": 4}, {"cluster.gpus_per_node": 8, "cluster.ranks_per_node": 4}),
        ({"gpus_per_task": 2}, {"cluster.gpus_per_node": 2, "cluster.ranks_per_node": 1}),
        ({"gpus_per_node": 4}, {"cluster.gpus_per_node": 4, "cluster.ranks_per_node": None}),
        ({"setup": [r"cd \\\${A} ${B}"]}, {"cluster.setup": ["cd ${A} ${B}"]}),
        ({"max_num_timeout": 5}, {"run.resumable": True, "run.max_requeues": 5}),
        ({}, {"run.resumable": None, "run.max_requeues": 0}),
        ({"rankwise": {"run": {"resumable": True}}}, {"run.resumable": True, "run.max_requeues": None}),
        ({"nodes": 2, "rankwise": {"cluster": {"nodes": 3}}}, {"cluster.nodes": 3}),
        ({"additional_parameters": {"mail_type": "END"}}, {"cluster.sbatch.mail-type": "END"}),
        ({"additional_parameters": {"output": "x"}}, {"cluster.sbatch.output": None}),
        ({"nodes": 2, "additional_parameters": {"ntasks": 6}}, {"cluster.ranks_per_node": 3}),
        ({"additional_parameters": {"signal": "B:USR1@90"}}, {"run.warning_signal": "USR1", "cluster.warning_s": 90}),
    ],
)
def test_translation(keys, expected):
    settings = on_slurm(**keys)
    assert {key: settings.get(key) for key in expected} == expected


def test_slurms_limits_are_not_passed_to_a_local_trial():
    settings = translate(dataclasses.asdict(LocalConf(mem_gb=4, timeout_min=5)), "local")
    assert settings == {"cluster.launcher": "local", "cluster.nodes": 1}


@pytest.mark.parametrize(
    "keys, advice",
    [
        ({"rankwise": {"run": {"dir": "x"}}}, "hydra.sweep.dir"),
        ({"nodes": 2, "additional_parameters": {"ntasks": 3}}, "cannot be divided among 2 nodes"),
        ({"additional_parameters": {"signal": 10}}, "USR1@120"),
        ({"additional_parameters": {"gpus-per-task": "a100:1"}}, "gres"),
    ],
)
def test_what_cannot_be_translated(keys, advice):
    with pytest.raises(Refused, match=advice):
        on_slurm(**keys)


def test_options_that_submitit_takes_with_a_plus_reach_sbatch():
    settings = translate(dataclasses.asdict(SlurmConf()) | {"exclusive": True, "mail_user": "me"}, "slurm")
    assert (settings["cluster.sbatch.exclusive"], settings["cluster.sbatch.mail-user"]) == (True, "me")


def test_slurms_keys_may_be_added_to_a_local_trial():
    keys = dataclasses.asdict(LocalConf()) | {"partition": "gpu", "additional_parameters": {"qos": "high"}}
    assert translate(keys, "local") == {"cluster.launcher": "local", "cluster.nodes": 1}


@pytest.mark.parametrize("schema, cluster", [(SlurmConf, "slurm"), (LocalConf, "local")])
def test_a_misspelt_key_is_refused_though_a_plus_has_added_it(schema, cluster):
    with pytest.raises(Refused, match=r"no key hydra\.launcher\.timeout\. Did you mean timeout_min"):
        translate(dataclasses.asdict(schema()) | {"timeout": 5}, cluster)


def test_a_refusal_does_not_advise_a_key_of_ones_own():
    with pytest.raises(Refused) as refusal:
        Composer(search_path([]), "bare").compose([Override("", "run.max_restart", 1, "1")])
    text = explained(refusal.value)
    assert "Did you mean run.max_restarts" in text and "+run." not in text
