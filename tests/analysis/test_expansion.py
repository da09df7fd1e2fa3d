import pytest

from lmaudit.analysis.study import Study, expand_study
from lmaudit.errors import UserError
from lmaudit.specs import StudySpec


def runs_of(name, overrides=None, **changes):
    study = expand_study(StudySpec.preset(name, **changes), overrides)
    return {condition.label: condition.runs for condition in study.conditions}


def test_headline_is_the_published_design():
    runs = runs_of("headline")
    fits = {arm: (item[0].tokenizer.name, item[0].tokenizer.fit_bytes) for arm, item in runs.items()}
    assert fits == {"raw_small": ("raw", 100_000), "raw": ("raw", None), "gpt2": ("gpt2", None)}
    assert [(run.seed, run.protocol.steps, run.tokenizer.sample) for run in runs["raw"]] == [
        (seed, 1000, 0) for seed in range(3)
    ]


@pytest.mark.parametrize("name", StudySpec.presets())
def test_overrides_reach_every_run(name, store):
    overrides = {"corpus": "files", "corpus.path": "x", "protocol.steps": 7, "tokenizer.vocab_size": 300}
    study = expand_study(StudySpec.preset(name, seeds=[4, 5]), overrides | {"model": "small"})
    assert {
        (run.corpus.kind, run.protocol.steps, run.tokenizer.vocab_size, run.model.width, run.seed)
        for condition in study.conditions
        for run in condition.runs
    } == {("files", 7, 300, 256, seed) for seed in (4, 5)}
    assert Study.load(study.save(store)) == study


def test_a_preset_keeps_the_fields_that_the_study_sets():
    runs = runs_of("vocab_sweep", {"protocol": "quick"})
    assert len(runs) == 7
    assert {(item[0].protocol.steps, item[0].protocol.train_bytes) for item in runs.values()} == {
        (400, 1.5e6)
    }


def test_a_value_of_the_grid_brings_its_other_settings():
    assert runs_of("budget")["raw, paper"][0].model.name == "tiny"
    narrowed = runs_of("budget", {"protocol": "scaled"})
    assert [(item[0].model.name, item[0].protocol.steps) for item in narrowed.values()] == [
        ("27M", 20_000)
    ] * 3


def test_a_protocol_that_was_changed_is_labelled_so():
    assert "raw, converged with steps 200" in runs_of("budget", {"protocol.steps": 200})
    assert "raw, converged with steps 200" in runs_of("budget", settings={"protocol.steps": 200})
    assert {"raw, paper", "raw, scaled with model tiny"} <= runs_of("budget", {"model": "tiny"}).keys()


def test_an_arm_of_plain_bytes_stays_bytes_under_a_vocabulary_size():
    runs = runs_of("headline", {"tokenizer.vocab_size": 4096}, arms={"raw": {"tokenizer": "bytes"}})
    assert [runs[arm][0].tokenizer.vocab_size for arm in ("raw", "gpt2")] == [256, 4096]


def test_an_empty_section_is_left_out():
    assert runs_of("headline", grid=None, settings=None, analyses=None) == runs_of("headline")


def test_small_and_large_are_the_ends_of_an_axis():
    sizes = [item[0].tokenizer.fit_bytes for item in runs_of("mdl", large_bytes=1_500_000).values()]
    assert sizes == [100_000, 500_000, 1_500_000]


def test_a_merge_path_is_followed_once_whatever_the_grid_says_of_training():
    grid = {"protocol": ["quick", "paper"], "tokenizer": {"vocab_size": [300, 400], "fit_bytes": [5e3, 9e3]}}
    study = expand_study(StudySpec.preset("mdl", grid=grid))
    assert [len(part) for part in study.group_conditions(study.analyses["mdl"]).values()] == [1, 1]


def test_resampling_gives_each_seed_its_own_sample():
    assert [run.tokenizer.sample for run in runs_of("headline", resample=True)["raw_small"]] == [0, 1, 2]


@pytest.mark.parametrize(
    ("overrides", "changes", "message"),
    [
        ({"tokenizer.fit_bytes": 5000}, {}, "study.small_bytes"),
        ({"tokenizer": "raw"}, {}, "defines the arm"),
        ({"tokenizer.pattern": "attach"}, {}, "under the same name"),
        ({}, {"small_bytes": 7e6}, "6000000 must exceed"),
        ({}, {"arms": {"a": "raw"}}, "a: {tokenizer: raw}"),
        ({}, {"analyses": {"x": {"first": "raw"}}}, "needs a kind, one of: paired, sweep"),
        ({}, {"settings": {"tokenizer.stop": "mdl", "tokenizer.stop.at": 1}}, "stop.at is not a setting"),
        ({"seed": 1}, {}, "study.seeds"),
        ({}, {"arms": {"raw": {"vocab_size": 300}}}, "Write tokenizer.vocab_size"),
        ({}, {"arms": {False: {}}}, "in quotes"),
        ({"protocol.stepz": 1}, {}, "protocol.stepz is not a setting"),
        ({}, {"seeds": [1, 1]}, "each once"),
        ({}, {"seeds": []}, "one or more"),
        ({}, {"large_bytes": 1000}, "must exceed"),
        ({}, {"arms": {"raw": {"tokenizer": "rwa"}}}, "Arm 'raw'.*no tokenizer 'rwa'"),
        ({}, {"analyses": {"data": {"first": "nobody"}}}, "names the arm 'nobody'"),
        ({}, {"analyses": {"x": {"kind": "sweep"}}}, "study.grid.tokenizer.vocab_size"),
        ({}, {"analyses": {"x": {"kind": "paired", "first": "raw", "second": "raw"}}}, "with itself"),
        ({}, {"grid": {"protocol.steps": [5, 5]}}, "twice"),
        ({}, {"grid": {"protocol.steps": []}}, "is empty"),
        ({}, {"grid": {"tokenizer.fit_bytes": [5000]}}, "Both the grid and the arm"),
        ({}, {"grid": {"protocol": [{"model": "small"}]}}, "must give a value"),
        ({}, {"arms": {"raw": {"protocol.steps": 5}}}, "differ in protocol"),
    ],
)
def test_mistakes_are_named(overrides, changes, message):
    with pytest.raises(UserError, match=message):
        runs_of("headline", overrides, **changes)
