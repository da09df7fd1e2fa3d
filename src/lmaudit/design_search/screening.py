"""Forecast each design's gain over the baseline with no language model, and select the designs to train."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest

from lmaudit.comparison.documents import ScoredDocuments
from lmaudit.comparison.forecast import NEGLIGIBLE_BPB, measure_candidate, select_counted_text
from lmaudit.comparison.planning import FIT_BYTES_PER_TYPE, scale_fitting_sample
from lmaudit.design_search.space import BASELINE, PATTERN_CHOICES, Design, list_single_changes
from lmaudit.errors import UserError
from lmaudit.forecast.calibration import load_calibration
from lmaudit.forecast.gaps import Candidate, forecast_gap
from lmaudit.forecast.scaling import Target
from lmaudit.progress import open_progress_bar
from lmaudit.runs import Planner
from lmaudit.specs import RunSpec
from lmaudit.specs.compare import Budget
from lmaudit.specs.search import SearchSpec
from lmaudit.specs.tokenizer import DEFAULT_FIT_BYTES
from lmaudit.tokenization import Tokenizer, build_tokenizer
from lmaudit.tokenization.export.rank_file import RankFileError, build_rank_file

VOCAB_SIZES = tuple(2**exponent for exponent in range(9, 19))
SEARCHED_SIZE_COUNT = 4


@dataclass(frozen=True)
class ScreenedDesign:
    design: Design
    run: RunSpec
    forecast_gain: float | None = None
    """The baseline's BPB minus this design's, at the target. None if it could not be fitted."""
    token_ratio: float | None = None
    """Its tokens over the baseline's."""
    rejection: str | None = None
    """The constraint that it violates, or why it cannot be a candidate."""


class Screener:
    """Measures designs on the text that `baseline` scores."""

    def __init__(self, baseline: RunSpec, target: Target, planner: Planner) -> None:
        self.baseline, self._target, self._planner = baseline, target, planner
        self._corpus = planner.corpus(baseline.capped_corpus)
        self._text = self._corpus.partition("lm_val")
        self._documents = ScoredDocuments.from_partition(self._text, baseline.corpus)
        self._counted = select_counted_text(baseline.corpus, self._corpus, planner.store)
        self._fit = load_calibration().interpolate_fit(self._counted.text_bytes)

    def choose_vocab_size(self) -> tuple[int, dict[int, float]]:
        """Return the smallest size that is as good as the best, and each size's forecast loss against that.

        Sizes are compared at equal FLOPs, since under any other budget a larger one costs nothing.
        """
        fit_bytes = self.baseline.tokenizer.numeric_fit_bytes or self._corpus.partition("tok_fit").text_bytes
        supported = [size for size in VOCAB_SIZES if size * FIT_BYTES_PER_TYPE <= fit_bytes]
        sizes = supported[-SEARCHED_SIZE_COUNT:] or VOCAB_SIZES[:1]
        largest = scale_fitting_sample(self.baseline, sizes[-1], self._planner)
        candidates = {
            size: self._measure(largest.replace(tokenizer={"vocab_size": size}))[0] for size in sizes
        }
        losses = {size: self._forecast_gap(candidates[size], candidates[sizes[0]], "flops") for size in sizes}
        losses = {size: loss - min(losses.values()) for size, loss in losses.items()}
        return min(size for size in sizes if losses[size] < NEGLIGIBLE_BPB), losses

    def screen_designs(self, spec: SearchSpec) -> list[ScreenedDesign]:
        """Screen every single change, and then each algorithm and marker with the changes that gained."""
        weights = self._corpus.partition("tok_fit").domain_weights
        reference = self._measure(self.baseline)[0]
        names_by_rates = {tuple(reference.rates.values()): BASELINE.name}

        def screen(design: Design) -> ScreenedDesign:
            run = design.build_run(self.baseline, weights)
            try:
                run = self._match_sample_size(run)
                candidate, tokenizer = self._measure(run)
            except UserError as error:
                return ScreenedDesign(design, run, rejection=f"it cannot be fitted: {error}")
            ratio = candidate.rates["tokens"] / reference.rates["tokens"]
            first_name = names_by_rates.setdefault(tuple(candidate.rates.values()), design.name)
            rejection = (
                f"it segments this text as {first_name} does"
                if first_name != design.name
                else _find_violation(tokenizer, ratio, spec)
            )
            gain = self._forecast_gap(reference, candidate, spec.budget)
            return ScreenedDesign(design, run, gain, ratio, rejection)

        def screen_all(label: str, designs: Sequence[Design]) -> list[ScreenedDesign]:
            screened = []
            with open_progress_bar(label, len(designs), "design") as bar:
                for design in designs:
                    screened.append(screen(design))
                    bar.update()
            return screened

        singles = screen_all("Screening", list_single_changes(has_domains=len(weights) > 1))
        return singles + screen_all("Combining", _list_combinations(singles))

    def _match_sample_size(self, run: RunSpec) -> RunSpec:
        """Other `fit_weights` can allow a larger sample than the baseline has, or only a smaller one."""
        if run.corpus == self.baseline.corpus:
            return run
        corpora = self._corpus, self._planner.corpus(run.capped_corpus)
        sizes = [corpus.partition("tok_fit").text_bytes for corpus in corpora]
        fit_bytes = min(run.tokenizer.numeric_fit_bytes or DEFAULT_FIT_BYTES, *sizes)
        return run.replace(tokenizer={"fit_bytes": fit_bytes})

    def _measure(self, run: RunSpec) -> tuple[Candidate, Tokenizer]:
        store = self._planner.store
        tokenizer = build_tokenizer(run.tokenizer, self._planner.corpus(run.capped_corpus), store).tokenizer
        return measure_candidate([tokenizer], self._counted, self._text, self._documents, store)[0], tokenizer

    def _forecast_gap(self, first: Candidate, second: Candidate, budget: Budget) -> float:
        return forecast_gap(first, second, self._target, budget, self._fit).mean


def _find_violation(tokenizer: Tokenizer, token_ratio: float, spec: SearchSpec) -> str | None:
    if not spec.allows_token_ratio(token_ratio):
        return f"its tokens exceed max_extra_tokens={spec.max_extra_tokens:g}"
    if spec.require_tiktoken:
        try:
            build_rank_file(json.loads(tokenizer.path.read_bytes()))
        except RankFileError:
            return "it cannot be a tiktoken rank file"
    return None


def _sort_by_forecast(screened: Iterable[ScreenedDesign]) -> list[ScreenedDesign]:
    """Return the designs that have no rejection, best first."""
    return sorted(
        (item for item in screened if not item.rejection), key=lambda item: -(item.forecast_gain or 0)
    )


def _merge_gains(singles: Iterable[ScreenedDesign]) -> Design:
    """Return the baseline with the best value of each pattern or weight choice that has a forecast gain."""
    improved = BASELINE
    for item in sorted(singles, key=lambda item: item.forecast_gain or 0):
        if (item.forecast_gain or 0) > 0 and item.design.changes.keys() <= {*PATTERN_CHOICES, "fit_weights"}:
            improved = replace(improved, **item.design.changes)
    return improved


def _list_combinations(singles: Sequence[ScreenedDesign]) -> list[Design]:
    # A choice that violates a constraint alone may keep to it in a combination.
    bases = [_merge_gains(_sort_by_forecast(singles)), _merge_gains(singles)]
    variants = [
        item.design.changes for item in singles if item.design.changes.keys() <= {"algorithm", "markers"}
    ]
    variants += [{"markers": "digits", "algorithm": "mingram"}, {"markers": "digits", "case_codes": True}]
    designs = dict.fromkeys(base.apply(**changes) for base in bases for changes in [{}, *variants])
    known = {BASELINE, *(item.design for item in singles)}
    return [design for design in designs if design not in known]


def select_candidates(screened: Sequence[ScreenedDesign]) -> list[ScreenedDesign]:
    """Return the designs that are worth training, in order of priority.

    A design without markers needs a forecast gain. The backtest shows that the forecast cannot tell whether
    markers help, so it only orders those among themselves, and the two lists alternate.
    """
    ranked = _sort_by_forecast(screened)
    plain = [item for item in ranked if not item.design.has_markers and (item.forecast_gain or 0) > 0]
    marked = [item for item in ranked if item.design.has_markers]
    return [item for item in chain(*zip_longest(plain, marked)) if item]
