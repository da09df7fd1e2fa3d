"""However a budget is reached, its result equals that of a separate run with that budget."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from lmaudit.errors import UserError
from lmaudit.lm.history import Evaluation, derive_budget_curve
from lmaudit.runs import read_record, read_records, verify_checkpoint
from lmaudit.specs import ProtocolSpec

# With little text and a high learning rate, lm_bpb starts to rise within a few dozen steps.
OVERFIT = ["corpus.bytes.lm_train=400", "optimizer.embedding_lr=0.03", "optimizer.warmup_steps=0"]


def get_scores(result):
    curve = [(point["step"], point["lm_bpb"], point["train_loss"]) for point in result["curve"]]
    return result["lm_bpb"], result["lm_bpb_complete"], result["best_step"], result["stopped_early"], curve


@pytest.fixture
def train(cli, toy_run):
    return lambda steps, *overrides: cli.json("train", *toy_run, f"protocol.steps={steps}", *overrides)


@pytest.fixture
def train_in_new_store(train, tmp_path):
    indices = itertools.count()
    return lambda *args: train(*args, f"output_dir={tmp_path / f'store-{next(indices)}'}")


@pytest.fixture
def executed_steps():
    """The number of each optimizer step that has been executed."""
    steps = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: steps.append(optimizer.step_count)):
        yield steps


@pytest.mark.parametrize("first", [3, 8, 10])
def test_longer_budget_resumes_from_shorter(train, train_in_new_store, executed_steps, first):
    train(first)
    longer = train(18)
    assert executed_steps == list(range(1, 19))
    assert longer["resumed_from_step"] == first
    expected = train_in_new_store(18)
    assert (get_scores(longer), longer["checkpoint_sha256"]) == (
        get_scores(expected),
        expected["checkpoint_sha256"],
    )


def test_shorter_scheduled_budget_is_derived_from_history(train, train_in_new_store, executed_steps):
    train(16)
    shorter = train(8)
    assert len(executed_steps) == 16
    expected = train_in_new_store(8)
    assert get_scores(shorter) == get_scores(expected)
    with pytest.raises(UserError, match=r"also_steps=\[8\]"):
        verify_checkpoint(read_record(shorter["run_dir"]))
    assert train(8, "protocol.also_steps=[8]")["checkpoint_sha256"] == expected["checkpoint_sha256"]


def test_replay_with_different_rounding_preserves_stored_score(train, store):
    train(12)
    first = train(8)
    replay = train(8, "protocol.also_steps=[8]", "trainer.micro_batch_size=1")
    assert 0 < abs(replay["lm_bpb"] - first["lm_bpb"]) < 1e-3
    verify_checkpoint(read_record(replay["run_dir"]))
    assert train(8) == first
    assert train(8, "protocol.also_steps=[8]")["run_dir"] == replay["run_dir"]
    assert len(read_records(store)) == 2


def test_unscheduled_budget_is_replayed_and_keeps_latest_checkpoint(
    train, train_in_new_store, executed_steps
):
    directory = Path(train(16)["run_dir"]).parent
    replayed, longer = train(6), train(20)
    assert executed_steps == [*range(1, 17), *range(1, 7), *range(17, 21)]
    assert sorted(path.name for path in directory.iterdir()) == [
        "resume-20",
        "steps-16",
        "steps-20",
        "steps-6",
    ]
    assert [get_scores(replayed), get_scores(longer)] == [
        get_scores(train_in_new_store(6)),
        get_scores(train_in_new_store(20)),
    ]


def test_also_steps_adds_no_training_and_changes_no_score(train, train_in_new_store, executed_steps):
    longer, shorter = train(16, "protocol.also_steps=[6]"), train(6)
    assert len(executed_steps) == 16
    assert get_scores(longer) == get_scores(train_in_new_store(16))
    assert shorter["checkpoint_sha256"] == train_in_new_store(6)["checkpoint_sha256"]


def test_long_run_publishes_shorter_presets(train, store):
    longer = train(401, "protocol.eval_every=null", "protocol.batch_size=1", "protocol.context=8")
    assert [point["step"] for point in longer["curve"]] == [100, 200, 300, 400, 401]
    quick, _ = read_records(store)
    assert (quick.spec.protocol.name, quick.last_step) == ("quick", 400)
    verify_checkpoint(quick)


def test_early_stopping_keeps_best_checkpoint(train, train_in_new_store, executed_steps):
    stopped = train(200, *OVERFIT, "protocol.patience=2")
    assert (stopped["stopped_early"], stopped["still_improving"]) == (True, False)
    assert len(executed_steps) == stopped["last_step"] == stopped["best_step"] + 8
    longer = train(stopped["last_step"] + 12, *OVERFIT)
    assert longer["resumed_from_step"] == stopped["last_step"]
    assert (
        longer["checkpoint_sha256"]
        == stopped["checkpoint_sha256"]
        == train_in_new_store(stopped["best_step"], *OVERFIT)["checkpoint_sha256"]
    )

    executed_steps.clear()
    lower_patience = train(200, *OVERFIT, "protocol.patience=1")
    assert (lower_patience["last_step"], executed_steps) == (stopped["best_step"] + 4, [])
    assert lower_patience["checkpoint_sha256"] == stopped["checkpoint_sha256"]


def test_unscheduled_evaluation_is_excluded_from_longer_budgets():
    history = [
        Evaluation(step, np.array([bits]), 0, 0, "") for step, bits in {4: 9, 6: 1, 8: 8, 12: 7}.items()
    ]

    def list_curve_steps(budget, patience=None):
        curve = derive_budget_curve(history, ProtocolSpec(steps=budget, eval_every=4, patience=patience))
        return curve and [point.step for point in curve]

    assert [list_curve_steps(budget) for budget in (6, 10, 16)] == [[4, 6], None, None]
    assert list_curve_steps(12, patience=1) == [4, 8, 12]
