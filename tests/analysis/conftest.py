import numpy as np
import pytest

from lmaudit.comparison.design import Measured
from lmaudit.runs.record import DOCUMENT_BITS, CurvePoint, RunRecord
from lmaudit.specs import ROLES, RunSpec, TokenizerSpec
from lmaudit.store import compute_cache_key


@pytest.fixture(scope="session")
def measured(tmp_path_factory):
    """Makes a condition with the given LM-BPB for seeds 0, 1, ..., with no training.

    `first_token_bpb` is what `lm_bpb_complete` adds. By default it depends on the tokenizer.
    """
    base, root = RunSpec(), tmp_path_factory.mktemp("measured")
    document_bytes = np.arange(5_000, 100_000, 10_000)

    def write_bits(bpb, first_token_bpb, steps):
        run_dir = root / f"{bpb}-{first_token_bpb}-{steps}"
        run_dir.mkdir(exist_ok=True)
        bits = bpb * document_bytes + np.linspace(-500, 500, 10)
        np.savez(
            run_dir / DOCUMENT_BITS,
            best=bits,
            first_token=np.full(10, first_token_bpb * document_bytes.mean()),
            document_bytes=document_bytes,
            steps=[steps // 2, steps],
            curve=[bits + 0.2 * document_bytes, bits],
        )
        return run_dir

    def make_conditions(
        arm,
        bpb,
        *,
        point=None,
        setting="a",
        text="a",
        realized=None,
        steps=1000,
        first_token_bpb=None,
        **tokenizer,
    ):
        spec = TokenizerSpec(**{"name": arm, "pattern": arm} | tokenizer)
        identity = compute_cache_key(spec.model_dump(exclude={"name"}))
        if first_token_bpb is None:
            first_token_bpb = 0.02 + 1e-4 * int(identity[:4], 16) / 2**16
        size = spec.fit_bytes or 6_000_000
        protocol = base.protocol.replace(steps=steps)
        records = [
            RunRecord(
                spec=base.model_copy(update={"tokenizer": spec, "seed": seed, "protocol": protocol}),
                key=f"{identity}{seed}",
                setting=setting,
                lm_bpb=value,
                lm_bpb_complete=value + first_token_bpb,
                run_dir=write_bits(value, first_token_bpb, steps),
                best_step=steps,
                last_step=steps,
                stopped_early=False,
                still_improving=True,
                curve=[
                    CurvePoint(
                        step=step,
                        lm_bpb=at,
                        lm_bpb_complete=at + first_token_bpb,
                        train_loss=5,
                        train_seconds=1,
                    )
                    for step, at in ((steps // 2, value + 0.2), (steps, value))
                ],
                val_documents=10,
                val_bytes=500_000,
                val_tokens=120_000,
                scored_tokens=119_000,
                train_bytes=6_000_000,
                train_tokens=1_500_000,
                vocab_size=realized or spec.vocab_size,
                fit_bytes=size + 1000 * (1 + spec.sample),
                body_parameters=400_000,
                embedding_parameters=128 * (realized or spec.vocab_size),
                precision="32-true",
                tokenizer_sha256=identity,
                checkpoint_sha256=compute_cache_key({"of": [identity, seed, setting]}),
                partitions={role: f"{role}-{text}" for role in ROLES},
                versions={"lmaudit": "0.1.0"},
                hardware="none",
            )
            for seed, value in (bpb.items() if isinstance(bpb, dict) else enumerate(bpb))
        ]
        return Measured(arm=arm, point=point or {}, records=records)

    return make_conditions


@pytest.fixture(scope="session")
def toy_study(toy_run):
    """Overrides that make any study small."""
    return [*toy_run, "study.small_bytes=4000", "study.large_bytes=40000", "study.seeds=[0,1]"]
